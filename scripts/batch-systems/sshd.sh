# An SSH server that admits only $JOB_USER, with a throw-away key. Settings: PORT.
# shellcheck shell=bash
PACKAGES=(openssh-server openssh-client)
PORT=${PORT:-16822}

start() {
    mkdir -p /run/sshd
    [[ -e host_key ]] || ssh-keygen -qt ed25519 -N '' -f host_key
    [[ -e user_key ]] || ssh-keygen -qt ed25519 -N '' -f user_key
    echo "[127.0.0.1]:$PORT $(<host_key.pub)" >known_hosts
    cat >sshd_config <<CONF
ListenAddress 127.0.0.1:$PORT
HostKey $DIR/host_key
PidFile none
AllowUsers $JOB_USER
AuthorizedKeysFile $DIR/user_key.pub
AuthenticationMethods publickey
DisableForwarding yes
# DIR may be under /tmp, which anyone can write to.
StrictModes no
# Without PAM, sshd refuses an account that has no password.
UsePAM yes
CONF
    publish SSH_DESTINATION="$JOB_USER@127.0.0.1" SSH_PORT="$PORT" SSH_KEY="$DIR/user_key" \
        SSH_KNOWN_HOSTS="$DIR/known_hosts"
    spawn sshd /usr/sbin/sshd -D -e -f "$DIR/sshd_config"
    wait_for 10 grep -q "Server listening" sshd.out
}

stop() { halt sshd; }
