"""Daytona's hosted VMs, through version 2 of its SDK."""

from sandlease.providers.daytona.provider import DaytonaProvider

__all__ = ["DaytonaProvider"]
