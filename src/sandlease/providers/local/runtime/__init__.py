"""The code that runs outside the calling program: the fork server, and each sandbox's init.

Every sandbox is a fork of one interpreter that holds just this, so it imports only the standard
library, little of that, and nothing from the rest of Sandlease.
"""
