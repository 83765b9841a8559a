# An SSH server that admits only $JOB_USER, with a throw-away key. On PORT+1 it also wants a second key, as
# a second factor, and allows two sessions on a connection. Settings: PORT.
# shellcheck shell=bash
PACKAGES=(openssh-server openssh-client)
PORT=${PORT:-16802}

start() {
    mkdir -p /run/sshd
    local key strict=$((PORT + 1))
    for key in host_key user_key second_key; do
        [[ -e $key ]] || ssh-keygen -qt ed25519 -N '' -f $key
    done
    echo "[127.0.0.1]:$PORT,[127.0.0.1]:$strict $(<host_key.pub)" >known_hosts
    cat >sshd_config <<CONF
ListenAddress 127.0.0.1:$PORT
ListenAddress 127.0.0.1:$strict
HostKey $DIR/host_key
PidFile none
AllowUsers $JOB_USER
AuthorizedKeysFile $DIR/user_key.pub $DIR/second_key.pub
AuthenticationMethods publickey
DisableForwarding yes
# DIR may be under /tmp, which anyone can write to.
StrictModes no
# Without PAM, sshd refuses an account that has no password.
UsePAM yes
# So that every connection is logged.
LogLevel VERBOSE
Match LocalPort $strict
    AuthenticationMethods publickey,publickey
    MaxSessions 2
CONF
    publish SSH_DESTINATION="$JOB_USER@127.0.0.1" SSH_PORT="$PORT" SSH_KEY="$DIR/user_key" \
        SSH_KNOWN_HOSTS="$DIR/known_hosts" SSH_TWO_FACTOR_PORT="$strict" SSH_SECOND_KEY="$DIR/second_key"
    spawn sshd /usr/sbin/sshd -D -e -f "$DIR/sshd_config"
    wait_for listening "$PORT"
    wait_for listening "$strict"
}

stop() { halt sshd; }
