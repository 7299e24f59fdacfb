//! Brings the cluster up. Its settings are stock, but for timeouts that suit emulation.

use std::{fs, path::Path, sync::OnceLock};

use serde_json::json;

use super::cluster::{get, sh, try_sh};
use crate::{
    harness::{is_v2, until},
    heartbeat::{Activity, NODE_LIMIT},
};

/// Which runtime the node has.
#[derive(Clone, Copy, Debug)]
pub struct Flavor {
    /// The folder of containerd and its shim.
    containerd: &'static str,
    runtime: &'static str,
    pub has_systemd_driver: bool,
    /// The `cpu.weight` that the runtime computes from a request of 100m, which is 102 shares.
    pub weight_of_100m: &'static str,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The node is the whole machine, and has cgroup v2.
    Usual,
    V1,
    /// The node is a container.
    Nested,
}

static FLAVOR: OnceLock<Flavor> = OnceLock::new();

impl Flavor {
    pub fn named(name: &str) -> Self {
        let (containerd, runtime, has_systemd_driver, weight_of_100m) = match name {
            "current" | "v1" | "kind" => ("/opt/current", "/opt/current/runc", true, "17"),
            "old" => ("/usr/bin", "runc", false, "4"),
            "crun" => ("/usr/bin", "crun", true, "4"),
            _ => panic!("no node is called {name}"),
        };
        let layout = match name {
            "v1" => Layout::V1,
            "kind" => Layout::Nested,
            _ => Layout::Usual,
        };
        Self { containerd, runtime, has_systemd_driver, weight_of_100m, layout }
    }

    pub fn is_current(self) -> bool {
        self.containerd == "/opt/current"
    }

    pub fn get() -> Self {
        *FLAVOR.get().unwrap()
    }
}

/// The API server listens on its own service address, so that pods reach it without kube-proxy.
const MACHINE: &str = "
    for module in /opt/modules/$(uname -r | cut -d . -f 1,2)/*; do insmod $module; done
    hostname node; echo node > /etc/hostname; echo 127.0.0.1 localhost node > /etc/hosts; rm -f /etc/resolv.conf; : > /etc/resolv.conf
    ip link add lan type dummy; ip address add 10.96.0.1/24 dev lan; ip link set lan up; ip route add default dev lan
    ip rule add priority 10 lookup local; ip rule delete priority 0
    fallocate --length 256M /swap; chmod 600 /swap; mkswap /swap; swapon /swap
    echo 8 > /proc/sys/vm/nr_hugepages; ln -s nvme0n1 /dev/root; ln -s /payload/node /bin/workload
    mkdir -p /etc/k8s /etc/cni/net.d /root/.kube; cd /etc/k8s
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
    $new -subj /CN=ca -keyout ca.key -out ca.crt
    openssl pkey -in ca.key -pubout -out ca.pub
    $new -subj /CN=api -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
        -addext subjectAltName=IP:10.96.0.1 -addext basicConstraints=CA:FALSE
    echo admin,admin,admin,system:masters > tokens.csv; echo developer,developer,developer >> tokens.csv
";

const SERVICES: [(&str, &str); 6] = [
    (
        "etcd",
        "etcd --data-dir /run/etcd --unsafe-no-fsync --log-level error --heartbeat-interval 500 --election-timeout 2500",
    ),
    (
        "apiserver",
        "kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address 10.96.0.1 \
         --service-cluster-ip-range 10.96.0.0/24 --tls-cert-file api.crt --tls-private-key-file api.key \
         --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged --endpoint-reconciler-type none \
         --service-account-issuer local --service-account-key-file ca.pub --service-account-signing-key-file ca.key \
         --disable-admission-plugins TaintNodesByCondition --enable-priority-and-fairness=false",
    ),
    (
        "controllers",
        "kube-controller-manager --kubeconfig /root/.kube/config --leader-elect=false --secure-port 0 --root-ca-file ca.crt \
         --controllers daemonset,deployment,replicaset,job,serviceaccount,root-ca-cert-publisher",
    ),
    (
        "scheduler",
        "kube-scheduler --kubeconfig /root/.kube/config --leader-elect=false --secure-port 0",
    ),
    (
        "kubelet",
        "kubelet --kubeconfig /root/.kube/config --config kubelet.json --node-ip 10.96.0.1",
    ),
    // The proxy lets the scenarios ask the API server without the cost of starting kubectl.
    ("api-proxy", "kubectl proxy --kubeconfig /root/.kube/config"),
];

pub fn prepare_machine(flavor: Flavor) {
    let _activity = Activity::begin("the machine's start", NODE_LIMIT);
    assert_eq!(is_v2(), flavor.layout != Layout::V1);
    // Start D-Bus first. It can time out if it starts during a reload, beside the control plane.
    until("the system bus", || try_sh("systemctl start dbus").is_ok());
    sh(MACHINE);
    // The kernel patches its scheduler when the first CPU quota is set and when the last is removed.
    // That can crash QEMU if another CPU runs meanwhile, so set a lasting quota while only one does.
    sh(
        "systemd-run --property CPUQuota=50% sleep infinity; echo 1 > /sys/devices/system/cpu/cpu1/online",
    );
}

pub fn boot(flavor: Flavor) {
    let _activity = Activity::begin("the cluster's start", NODE_LIMIT);
    FLAVOR.set(flavor).unwrap();
    configure(flavor);
    let containerd = format!("{}/containerd --config containerd.toml", flavor.containerd);
    for (name, command) in SERVICES.into_iter().chain([("containerd", containerd.as_str())]) {
        // As in kind, kubelet's cgroup root is the slice that it runs in.
        let is_in_own_slice = name == "kubelet" && flavor.layout == Layout::Nested;
        let slice = if is_in_own_slice { "kubelet" } else { "system" };
        // Kubelet exits if the runtime does not answer yet, so kubeadm's unit starts it again too.
        let restart = if name == "kubelet" { "always" } else { "no" };
        let unit = format!(
            "[Service]\nExecStart={command}\nWorkingDirectory=/etc/k8s\nEnvironment=GOGC=400 PATH={}:/usr/bin:/usr/sbin\n\
             Slice={slice}.slice\nDelegate=yes\nKillMode=process\nTimeoutStopSec=5\nOOMScoreAdjust=-999\n\
             Restart={restart}\nRestartSec=3\n",
            flavor.containerd
        );
        fs::write(format!("/etc/systemd/system/{name}.service"), unit).unwrap();
    }
    sh("systemctl daemon-reload; systemctl start etcd apiserver containerd api-proxy");
    let ctr = format!("{}/ctr --namespace k8s.io", flavor.containerd);
    // Each start of `ctr` takes CPU time from the API server, so look for the socket before asking.
    until("containerd", || {
        Path::new("/run/containerd/containerd.sock").exists()
            && try_sh(&format!("{ctr} version")).is_ok()
    });
    sh(&format!("for image in /payload/*.tar; do {ctr} images import $image; done"));
    until("the API server", || {
        get("/api/v1/namespaces/default/services/kubernetes")["kind"] == "Service"
    });
    sh("systemctl start controllers scheduler kubelet");
    until("the node", || {
        get("/api/v1/nodes/node")["status"]["conditions"].to_string().contains("KubeletReady")
    });
    let versions = sh(&format!("{containerd} --version; {} --version | head -1", flavor.runtime));
    println!("The node is ready: {}", versions.replace('\n', "; "));
}

fn configure(Flavor { runtime, has_systemd_driver, layout, .. }: Flavor) {
    let containerd = format!(
        r#"version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "workload:1"
        cni.bin_dir = "/usr/lib/cni"
        containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
        containerd.runtimes.runc.options = {{ BinaryName = "{runtime}", SystemdCgroup = {has_systemd_driver} }}
        [plugins."io.containerd.nri.v1.nri"]
        disable = false
        plugin_registration_timeout = "30s"
        plugin_request_timeout = "15s"
        "#
    );
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": if has_systemd_driver { "systemd" } else { "cgroupfs" },
        "cgroupRoot": if layout == Layout::Nested { "/kubelet" } else { "" },
        "failSwapOn": false,
        "authentication": {"webhook": {"enabled": false}, "anonymous": {"enabled": true}},
        "authorization": {"mode": "AlwaysAllow"},
        "tlsCertFile": "/etc/k8s/api.crt",
        "tlsPrivateKeyFile": "/etc/k8s/api.key",
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "10Mi"},
        "featureGates": {"KubeletCrashLoopBackOffMax": true},
        "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    });
    let network = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}],
    });
    let access = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "contexts": [
            {"name": "local", "context": {"cluster": "local", "user": "admin"}},
            {"name": "developer", "context": {"cluster": "local", "user": "developer"}},
        ],
        "clusters": [{"name": "local", "cluster": {"server": "https://10.96.0.1", "certificate-authority": "/etc/k8s/ca.crt"}}],
        "users": [{"name": "admin", "user": {"token": "admin"}}, {"name": "developer", "user": {"token": "developer"}}],
    });
    for (path, text) in [
        ("/etc/k8s/containerd.toml", containerd),
        ("/etc/k8s/kubelet.json", kubelet.to_string()),
        ("/etc/cni/net.d/pods.conflist", network.to_string()),
        ("/root/.kube/config", access.to_string()),
    ] {
        fs::write(path, text).unwrap();
    }
    sh("chmod 600 /root/.kube/config");
}
