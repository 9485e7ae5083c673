"""One pod for each sandbox, in a Job whose deadline the cluster enforces by itself."""

from sandlease.providers.kubernetes.provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
