"""A real Kubernetes of two nodes, each in namespaces of its own, joined by a bridge.

The API server is relayed to a loopback port of this machine, so wardens reach it too. The cluster
has no DNS and no storage provisioner, and it doesn't enforce NetworkPolicy.
"""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import httpx

from sandlease.providers.kubernetes import KubernetesProvider
from tests.support import images
from tests.support.cache import CACHE
from tests.support.namespaces import Namespaces
from tests.support.requirements import require, require_modules, require_programs, require_root
from tests.support.waiting import wait_until

NAMESPACE = "sandboxes"
NODES = ("node-1", "node-2")
SECOND_RUNTIME = "second-runc"
RBAC_MANIFEST = Path(__file__).parents[2] / "deploy" / "kubernetes-rbac.yaml"

_PROGRAMS = CACHE / "kubernetes" / "bin"
_PAUSE = "localhost/sandlease-pause:test"
_ADDRESSES = {"node-1": "10.77.0.1", "node-2": "10.77.0.2"}
_API_PORT = 6443
_VOLUMES = 5

_MAKE_CERTIFICATES = f"""
key() {{ openssl ecparam -name prime256v1 -genkey -noout -out $1.key; }}
key ca; key server; key admin; key accounts
openssl req -x509 -key ca.key -subj /CN=test-ca -addext keyUsage=keyCertSign -days 2 -out ca.crt
issue() {{
    openssl req -x509 -CA ca.crt -CAkey ca.key -key $1.key -subj $2 -days 2 -out $1.crt \
        -addext basicConstraints=CA:FALSE -addext "$3"
}}
issue server /CN=server subjectAltName=IP:127.0.0.1,IP:{",IP:".join(_ADDRESSES.values())}
issue admin /O=system:masters/CN=admin extendedKeyUsage=clientAuth
"""

# The kubelet would write these settings for the whole machine. It is shown files that already hold
# what it wants, and `protectKernelDefaults` makes it stop, not write, should one differ.
_SHIELD_SYSCTLS = """
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp -p /run)
    echo ${setting#*=} >$stand_in
    mount --bind $stand_in /proc/sys/${setting%=*}
done
"""

_CONTAINERD = """
version = 2
root = "{folder}/containerd"
[grpc]
address = "/run/containerd/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.{second}.runtime_type = "io.containerd.runc.v2"
"""

_GROUPS = {
    "jobs": "apis/batch/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "runtimeclasses": "apis/node.k8s.io/v1",
}
_CLUSTER_WIDE = ("namespaces", "nodes", "persistentvolumes", "runtimeclasses")


def _flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def wait_gently(condition, what, timeout=120):
    """Each look costs the API server a handshake, so look less often than `wait_until` does."""
    return wait_until(lambda: condition() or time.sleep(0.2), what, timeout)


def pod_name(box):
    return box.run(["hostname"], check=True).stdout.strip()


def job_name(box):
    return pod_name(box).rpartition("-")[0]


class Relay:
    """A loopback port of this machine that leads to one inside some namespaces."""

    def __init__(self, namespaces, port):
        self._namespaces = namespaces
        self._inner_port = port
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break every open connection."""
        for open_socket in list(self._sockets):
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                outer, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(outer,), daemon=True).start()

    def _serve(self, outer):
        with outer, contextlib.suppress(OSError):
            with self._namespaces.network():
                inner = socket.create_connection(("127.0.0.1", self._inner_port))
            with inner:
                self._sockets |= {outer, inner}
                back = threading.Thread(target=self._copy, args=(inner, outer), daemon=True)
                back.start()
                self._copy(outer, inner)
                back.join()
                self._sockets -= {outer, inner}

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Cluster:
    """`provider()` has only the rights of the shipped role. The other methods act as an admin."""

    def __enter__(self):
        require_root()
        require_modules("aiohttp", "yaml")
        require_programs("containerd", "ctr", "runc", "openssl")
        require((_PROGRAMS / "kubelet").exists(), "needs what .ci/install/kubernetes.sh installs")
        with contextlib.ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="sandlease-k8s-"))
            stack.callback(shutil.rmtree, self.folder)
            self.nodes = {
                name: stack.enter_context(Namespaces(self.folder / name)) for name in NODES
            }
            self.control = self.nodes["node-1"]
            self.relay = stack.enter_context(contextlib.closing(Relay(self.control, _API_PORT)))
            self.server = f"https://127.0.0.1:{self.relay.port}"
            self._make_credentials()
            self._api = stack.enter_context(self._admin_client())
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def provider(self, **settings):
        defaults = {"kubeconfig": str(self.kubeconfig), "image": images.BUSYBOX}
        return KubernetesProvider(**defaults | {"enforces_network_policy": True} | settings)

    def environment(self):
        """The same settings, for a provider that is given by name."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "SANDLEASE_KUBERNETES_IMAGE": images.BUSYBOX,
            "SANDLEASE_KUBERNETES_ENFORCES_NETWORK_POLICY": "true",
        }

    def call(self, method, path, body=None, namespace=NAMESPACE, **query):
        plural = path.partition("/")[0]
        place = "" if plural in _CLUSTER_WIDE else f"namespaces/{namespace}/"
        kind = "merge-patch+json" if method == "PATCH" else "json"
        response = self._api.request(
            method,
            f"/{_GROUPS.get(plural, 'api/v1')}/{place}{path}",
            params=query,
            json=body,
            headers={"Content-Type": f"application/{kind}"},
        )
        assert response.is_success, response.text
        return response.json()

    def list(self, plural, namespace=NAMESPACE, **query):
        return self.call("GET", plural, namespace=namespace, **query)["items"]

    def pod_of(self, box):
        (pod,) = self.list("pods", fieldSelector=f"metadata.name={pod_name(box)}")
        return pod

    def everything(self, namespace=NAMESPACE):
        """What sandboxes are made of, as "kind/name"."""
        return {
            f"{plural}/{item['metadata']['name']}"
            for plural in ("jobs", "pods", "secrets", "networkpolicies")
            for item in self.list(plural, namespace)
        }

    def add_namespace(self, name, labels=None):
        """Make a namespace with the shipped role, and return a kubeconfig that has only that."""
        self.call("POST", "namespaces", {"metadata": {"name": name, "labels": labels or {}}})
        apply = ["apply", "--validate=false", "-n", name, "-f", RBAC_MANIFEST]
        options = _flags(kubeconfig=self.admin_kubeconfig, cache_dir=self.folder / "kubectl")
        subprocess.run([_PROGRAMS / "kubectl", *options, *apply], check=True, capture_output=True)
        wait_gently(lambda: len(self.list("serviceaccounts", name)) == 2, "the default account")
        request = {"spec": {"expirationSeconds": 86400}}
        token = self.call("POST", "serviceaccounts/sandlease/token", request, name)
        user = {"token": token["status"]["token"]}
        return self.write_kubeconfig(self.folder / f"{name}.yaml", user, namespace=name)

    def write_kubeconfig(self, path, user, *, namespace=NAMESPACE, server=None):
        cluster = {
            "server": server or self.server,
            "certificate-authority-data": self.pem("ca.crt"),
        }
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.write_text(json.dumps(document))
        return path

    def pem(self, name):
        return base64.b64encode((self.folder / name).read_bytes()).decode()

    def load_image(self, archive):
        for node in self.nodes.values():
            node.run("ctr", "-n", "k8s.io", "images", "import", archive)

    def requests(self):
        """What the role's accounts have asked so far, from the API server's audit log."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    @contextlib.contextmanager
    def serving(self, node, server):
        """Enter a server's context, so that it listens on that node's loopback."""
        with contextlib.ExitStack() as stack:
            with self.nodes[node].network():
                entered = stack.enter_context(server)
            yield entered

    @contextlib.contextmanager
    def kubelet_stopped(self, name):
        self.nodes[name].signal(self._kubelets[name], signal.SIGSTOP)
        try:
            yield
        finally:
            self.nodes[name].signal(self._kubelets[name], signal.SIGCONT)
            self._wait_for_nodes()

    @contextlib.contextmanager
    def api_server_stopped(self):
        self.control.signal(self._api_server, signal.SIGKILL)
        self._api_server.wait()
        try:
            yield
        finally:
            self._start_api_server()
            self._wait(self._api_is_ready, "the API server", self.control, "kube-apiserver")
            self._wait_for_nodes()

    def _make_credentials(self):
        subprocess.run(
            ["sh", "-ec", _MAKE_CERTIFICATES], cwd=self.folder, check=True, capture_output=True
        )
        self.admin = {
            "client-certificate-data": self.pem("admin.crt"),
            "client-key-data": self.pem("admin.key"),
        }
        self.admin_kubeconfig = self.write_kubeconfig(self.folder / "admin.yaml", self.admin)
        inside = f"https://{_ADDRESSES['node-1']}:{_API_PORT}"
        self._inner = self.write_kubeconfig(self.folder / "inner.yaml", self.admin, server=inside)

    def _admin_client(self):
        tls = ssl.create_default_context(cafile=self.folder / "ca.crt")
        tls.load_cert_chain(self.folder / "admin.crt", self.folder / "admin.key")
        # No connection is kept, since tests cut them.
        fresh = httpx.Limits(max_keepalive_connections=0)
        return httpx.Client(
            base_url=self.server, verify=tls, trust_env=False, timeout=60, limits=fresh
        )

    def _start(self):
        self._join_nodes()
        self._daemon(self.control, "etcd", data_dir="/run/etcd")
        self._start_api_server()
        for name in NODES:
            self._start_containerd(name)
        pause = self.folder / "pause.tar"
        sleep = ["/bin/sh", "-c", "trap exit TERM; sleep 1000000 & wait"]
        images.write_archive(pause, [images.busybox_layer()], tag=_PAUSE, Entrypoint=sleep)
        self.load_image(pause)
        self.load_image(images.busybox_archive())
        self._wait(self._api_is_ready, "the API server", self.control, "kube-apiserver")
        self._start_controllers()
        self._kubelets = {name: self._start_kubelet(name) for name in NODES}
        self.kubeconfig = self.add_namespace(NAMESPACE)
        self._add_volumes()
        self._wait_for_nodes()

    def _join_nodes(self):
        first, second = self.nodes.values()
        self.control.sh(
            f"ip link add nodes type bridge; ip address add {_ADDRESSES['node-1']}/24 dev nodes;"
            "ip link set nodes up"
        )
        # Only from here can the second node's init be named by its pid.
        enter = ["nsenter", "-t", str(first.pid), "-n"]
        pair = f"ip link add peer type veth peer name uplink netns {second.pid}"
        subprocess.run([*enter, *pair.split()], check=True)
        first.sh("ip link set peer master nodes up")
        second.sh(f"ip address add {_ADDRESSES['node-2']}/24 dev uplink; ip link set uplink up")

    def _daemon(self, node, program, **options):
        env = os.environ | {"GOGC": "400"}  # CPU is scarcer than memory
        return node.start(program, _PROGRAMS / program, *_flags(**options), env=env)

    def _start_api_server(self):
        folder = self.folder
        accounts = {"level": "Metadata", "userGroups": [f"system:serviceaccounts:{NAMESPACE}"]}
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [accounts]}
        policy["omitStages"] = ["ResponseStarted", "ResponseComplete"]
        (folder / "audit.json").write_text(json.dumps(policy))
        self._api_server = self._daemon(
            self.control,
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=_ADDRESSES["node-1"],
            secure_port=_API_PORT,
            tls_cert_file=folder / "server.crt",
            tls_private_key_file=folder / "server.key",
            client_ca_file=folder / "ca.crt",
            authorization_mode="RBAC",
            kubelet_client_certificate=folder / "admin.crt",
            kubelet_client_key=folder / "admin.key",
            kubelet_certificate_authority=folder / "ca.crt",
            kubelet_preferred_address_types="InternalIP",
            service_account_key_file=folder / "accounts.key",
            service_account_signing_key_file=folder / "accounts.key",
            service_account_issuer="https://cluster.example.com",
            service_cluster_ip_range="10.77.255.0/24",
            audit_policy_file=folder / "audit.json",
            audit_log_path=folder / "audit.log",
        )

    def _start_controllers(self):
        common = {"kubeconfig": self._inner, "leader_elect": "false", "secure_port": 0}
        self._daemon(self.control, "kube-scheduler", **common)
        self._daemon(
            self.control,
            "kube-controller-manager",
            **common,
            service_account_private_key_file=self.folder / "accounts.key",
            root_ca_file=self.folder / "ca.crt",
            flex_volume_plugin_dir=self.folder / "flex",
            node_monitor_period="1s",
            node_monitor_grace_period="15s",
        )

    def _start_containerd(self, name):
        node = self.nodes[name]
        folder = node.folder
        pods = {"type": "host-local", "subnet": f"10.77.{NODES.index(name) + 1}.0/24"}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": pods}
        (folder / "cni").mkdir()
        (folder / "cni" / "pods.conflist").write_text(
            json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        )
        config = _CONTAINERD.format(folder=folder, pause=_PAUSE, second=SECOND_RUNTIME)
        (folder / "containerd.toml").write_text(config)
        node.start("containerd", "containerd", "--config", folder / "containerd.toml")
        self._wait(
            lambda: "successfully booted" in node.log("containerd"), name, node, "containerd"
        )

    def _start_kubelet(self, name):
        node = self.nodes[name]
        signals = ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available")
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "authentication": {"x509": {"clientCAFile": str(self.folder / "ca.crt")}},
            "tlsCertFile": str(self.folder / "server.crt"),
            "tlsPrivateKeyFile": str(self.folder / "server.key"),
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": node.cgroup,
            "failCgroupV1": False,
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "enforceNodeAllocatable": [],
            "evictionHard": dict.fromkeys(signals, "0%"),
            "imageGCHighThresholdPercent": 100,
            "makeIPTablesUtilChains": False,
            "volumePluginDir": str(node.folder / "volume-plugins"),
            "nodeLeaseDurationSeconds": 8,
            "nodeStatusUpdateFrequency": "2s",
            "nodeStatusReportFrequency": "5m",
        }
        (node.folder / "kubelet.json").write_text(json.dumps(config))
        node.sh(_SHIELD_SYSCTLS)
        return self._daemon(
            node,
            "kubelet",
            config=node.folder / "kubelet.json",
            kubeconfig=self._inner,
            hostname_override=name,
            node_ip=_ADDRESSES[name],
        )

    def _add_volumes(self):
        """Both nodes see this machine's folders, as they would a network filesystem."""
        for number in range(_VOLUMES):
            path = self.folder / "volumes" / str(number)
            path.mkdir(parents=True)
            spec = {
                "capacity": {"storage": "10Gi"},
                "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
                "hostPath": {"path": str(path)},
            }
            self.call(
                "POST", "persistentvolumes", {"metadata": {"name": f"v{number}"}, "spec": spec}
            )

    def _api_is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self._api.get("/readyz").is_success

    def _wait_for_nodes(self):
        def usable(node):
            conditions = {each["type"]: each["status"] for each in node["status"]["conditions"]}
            return conditions["Ready"] == "True" and not node["spec"].get("taints")

        self._wait(
            lambda: sum(map(usable, self.list("nodes"))) == len(NODES),
            "both nodes",
            self.nodes["node-2"],
            "kubelet",
        )

    def _wait(self, condition, what, node, daemon):
        try:
            wait_gently(condition, what, 240)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{node.log(daemon)}") from None
