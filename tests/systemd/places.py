"""The places that people run programs in, each as a command that runs another."""

import secrets

USER_OVER_SSH = "ssh user@localhost"
ROOT_OVER_SSH = "ssh root@localhost"
CONTAINER = " ".join(
    [
        "mkdir -p /var/tmp/empty/tmp && podman run --rm --privileged --network none",
        *(f"-v $(realpath {path}):{path}:ro" for path in ("/usr", "/bin", "/sbin", "/lib", "/opt")),
        "$(test -e /lib64 && echo -v /usr/lib64:/lib64:ro) -v /etc/ld.so.cache:/etc/ld.so.cache:ro",
        "-e HOME=/root -v /var/tmp/homes:/var/tmp/homes --rootfs /var/tmp/empty",
    ]
)


def service(*properties, options="--wait --pipe"):
    settings = " ".join(f"-p {each}" for each in properties)
    return f"systemd-run --quiet --unit test-{secrets.token_hex(4)} {options} {settings}"
