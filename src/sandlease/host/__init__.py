"""This machine: its folders, processes and sockets. Portable beyond Linux."""
