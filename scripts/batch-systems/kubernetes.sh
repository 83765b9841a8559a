# A one-node Kubernetes that runs real Pods, in a network namespace of its own. Run clients, and any server
# that pilots call, inside that: nsenter --net="$KUBE_NETNS" COMMAND...
# In a Pod, 127.0.0.1 leads to that namespace's loopback. The only image is $KUBE_IMAGE, and a Pod's
# resource limits are not enforced. Settings: KUBERNETES_PREFIX.
# shellcheck shell=bash
PACKAGES=(libseccomp2 mawk openssl)
PREFIX=${KUBERNETES_PREFIX:-/opt/dirac-wms-test/kubernetes}
IMAGE=localhost/python:test NODE_IP=10.88.0.1

is_unpacked() { [[ -e $PREFIX/complete ]]; }

unpack() (
    command -v micromamba >/dev/null || die "Kubernetes comes from conda-forge: put micromamba on the PATH"
    [[ -x $PREFIX/bin/kubelet ]] || micromamba create -qy -p "$PREFIX" --override-channels -c conda-forge \
        'kubernetes-server=1.34' 'kubernetes-client=1.34' 'kubernetes-node=1.34' etcd
    cd "$PREFIX"
    # Unpacked and not installed, so no system service comes with them.
    apt-get -qq update || true
    apt-get -q download containerd runc
    for deb in *.deb; do dpkg-deb -x "$deb" runtime && rm "$deb"; done
    make_image
    touch complete
)

# From this machine's Python and shell tools, so nothing is pulled.
make_image() {
    local python
    python=$(readlink -f /usr/bin/python3)
    rm -rf image
    mkdir -p image/root/{usr/{bin,lib,lib64},etc,tmp}
    ln -s usr/{bin,lib,lib64} image/root/
    chmod 1777 image/root/tmp
    {
        dpkg -L bash coreutils dash grep gzip sed tar | grep -E '^(/usr)?/bin/.'
        printf '%s\n' /usr/bin/{awk,python3} /bin/sh
    } | sort -u | xargs cp -Lft image/root/usr/bin 2>/dev/null || [[ -x image/root/bin/python3 ]]
    tar -C / -c --exclude test --exclude 'config-*' "usr/lib/${python##*/}" | tar -C image/root -x
    { ldd image/root/usr/bin/* image/root/usr/lib/python*/lib-dynload/* 2>/dev/null || true; } |
        grep -oP '\s\K/\S+(?= \(0x)' | sed -E 's,^(/usr)?,/usr,' | sort -u |
        xargs cp -L --parents -t image/root
    echo 'nobody:x:65534:65534::/nonexistent:/bin/false' >image/root/etc/passwd
    echo 'nogroup:x:65534:' >image/root/etc/group
    tar -C image/root -cf image/layer.tar .
    cat >image/config.json <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/usr/bin"], "Cmd": ["sleep", "infinity"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <image/layer.tar | cut -d' ' -f1)"]}}
JSON
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$IMAGE\"], \"Layers\": [\"layer.tar\"]}]" >image/manifest.json
    tar -C image -cf image.tar manifest.json config.json layer.tar
    rm -r image
}

inside() { nsenter --net="$KUBE_NETNS" "$@"; }
daemon() { spawn "$1" nsenter --net="$KUBE_NETNS" "$PREFIX/bin/$1" "${@:2}"; }
has_own_netns() { [[ $(readlink "$KUBE_NETNS") == net:* && ! $KUBE_NETNS -ef /proc/self/ns/net ]]; }
cgroup() { echo "$(findmnt -nfo TARGET -t cgroup2)/dirac-wms-kubernetes-$(cksum <<<"$DIR" | cut -d' ' -f1)"; }
cgroup_gone() { [[ ! -d $(cgroup) ]] || find "$(cgroup)" -depth -type d -delete; }

# It pauses after a failure, since each run of kubectl costs CPU that the daemons need.
kube() { inside "$PREFIX/bin/kubectl" --cache-dir "$DIR/cache" --request-timeout 30s "$@" || ! sleep 0.4; }

make_credentials() (
    umask 077
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens.csv
    # The API server shows the kubelet this certificate too, so it names a group that may read logs.
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
        -subj /O=system:masters/CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1 \
        -keyout server.key -out server.pem 2>openssl.log
    openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
    cat >kubeconfig <<CONF
apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $DIR/server.pem}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
CONF
)

start_control_plane() {
    daemon etcd --data-dir etcd --unsafe-no-fsync --heartbeat-interval 100 --election-timeout 500
    # The default reconciler refuses a loopback address, and no controller here would lift a new node's taint.
    daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 \
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --disable-admission-plugins TaintNodesByCondition --enable-priority-and-fairness=false \
        --tls-cert-file server.pem --tls-private-key-file server.key \
        --kubelet-client-certificate server.pem --kubelet-client-key server.key \
        --kubelet-preferred-address-types InternalIP \
        --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
        --service-account-issuer https://localhost --service-account-key-file accounts.key \
        --service-account-signing-key-file accounts.key
    wait_for kube get --raw /readyz
    local client=(--kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false)
    daemon kube-scheduler "${client[@]}"
    daemon kube-controller-manager "${client[@]}" --flex-volume-plugin-dir "$DIR/plugins" \
        --controllers job,garbagecollector,resourcequota,serviceaccount,ttl-after-finished
}

# A network plug-in: each Pod gets a cable to the node. Its own loopback stays down, so 127.0.0.1 is routed too.
make_network() {
    mkdir -p cni/{bin,taken}
    echo '{"cniVersion": "0.3.1", "name": "pods", "plugins": [{"type": "cable"}]}' >cni/pods.conflist
    cat >cni/bin/cable <<'SH'
#!/bin/sh
set -e
if [ "$CNI_COMMAND" = VERSION ]; then echo '{"cniVersion": "0.3.1", "supportedVersions": ["0.3.1"]}'; fi
[ "$CNI_COMMAND" = ADD ] || exit 0
if [ "${0##*/}" = loopback ]; then echo '{"cniVersion": "0.3.1"}'; exit; fi
n=256
until mkdir "${0%/*}/../taken/$n" 2>/dev/null; do n=$((n + 1)); done
address=10.88.$((n / 256)).$((n % 256))
ip link add pod$n type veth peer name "$CNI_IFNAME" netns "$CNI_NETNS"
echo 1 >/proc/sys/net/ipv4/conf/pod$n/route_localnet
ip link set pod$n up
ip route add $address dev pod$n
nsenter --net="$CNI_NETNS" sh -ec "
    echo 1 >/proc/sys/net/ipv4/conf/$CNI_IFNAME/route_localnet
    ip address add $address/16 dev $CNI_IFNAME
    ip link set $CNI_IFNAME up
    ip route add 127.0.0.1 via 10.88.0.1"
echo '{"cniVersion": "0.3.1", "interfaces": [{"name": "'$CNI_IFNAME'", "sandbox": "'$CNI_NETNS'"}],
       "ips": [{"version": "4", "address": "'$address'/16", "interface": 0}]}'
SH
    chmod +x cni/bin/cable
    ln -sf cable cni/bin/loopback
}

start_node() {
    make_network
    mkdir -p "$(cgroup)"
    cat >containerd.toml <<CONF
version = 2
root = "$DIR/containerd"
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.internal.v1.opt"]
grpc.address = "/run/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$IMAGE"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {conf_dir = "$DIR/cni", bin_dir = "$DIR/cni/bin"}
CONF
    cat >kubelet.yaml <<CONF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd.sock
address: $NODE_IP
healthzPort: 0
authentication: {anonymous: {enabled: false}, x509: {clientCAFile: $DIR/server.pem}}
tlsCertFile: $DIR/server.pem
tlsPrivateKeyFile: $DIR/server.key
volumePluginDir: $DIR/plugins
podLogsDir: $DIR/pod-logs
resolvConf: ""
makeIPTablesUtilChains: false
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%"}
CONF
    # Process 1 of the node's own PID and mount namespaces, so every Pod and mount ends with it.
    cat >node.sh <<SH
set -e
echo \$\$ >$(cgroup)/cgroup.procs
mount --bind $(cgroup) /sys/fs/cgroup
for d in /run /var/lib /var/log; do mount -t tmpfs tmpfs \$d; done
# The kubelet sets these for the whole machine. Give it copies to write to.
for f in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    cat /proc/sys/\$f >/run/\${f##*/}
    mount --bind /run/\${f##*/} /proc/sys/\$f
done
mount --make-rshared /
PATH=$PREFIX/runtime/usr/bin:$PREFIX/runtime/usr/sbin:/usr/bin:/usr/sbin:/bin:/sbin
containerd -c $DIR/containerd.toml &
until [ -S /run/containerd.sock ]; do sleep 0.1; done
ctr -a /run/containerd.sock -n k8s.io images import $PREFIX/image.tar
until [ -e $DIR/api-is-up ]; do sleep 0.1; done
$PREFIX/bin/kubelet --config $DIR/kubelet.yaml --kubeconfig $DIR/kubeconfig --root-dir $DIR/kubelet \\
    --cert-dir $DIR/kubelet/pki --hostname-override node --node-ip $NODE_IP &
wait
SH
    spawn node nsenter --net="$KUBE_NETNS" unshare --pid --mount-proc --ipc --uts --kill-child sh node.sh
}

start() {
    spawn netns unshare --net sleep infinity
    publish KUBE_NETNS="/proc/$(cut -d' ' -f1 pids/netns)/ns/net" KUBECONFIG="$DIR/kubeconfig" \
        KUBECTL="$PREFIX/bin/kubectl" KUBE_IMAGE=$IMAGE
    wait_for has_own_netns
    inside ip link set lo up
    inside ip address replace $NODE_IP/32 dev lo
    [[ -e kubeconfig ]] || make_credentials
    start_node
    start_control_plane
    touch api-is-up
    wait_for kube wait --for condition=Ready --timeout 20s node/node
    # Pods are refused until the controllers have made this account.
    wait_for kube get serviceaccount default
}

# An orderly shutdown is slow, and the data is throw-away.
stop() {
    local name
    for name in node kube-scheduler kube-controller-manager kube-apiserver etcd netns; do halt $name KILL; done
    rm -f api-is-up
    wait_for cgroup_gone
}
