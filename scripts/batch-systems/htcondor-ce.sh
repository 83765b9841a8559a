# HTCondor set up as an HTCondor-CE, which Debian doesn't package. Settings: those of htcondor.sh.
# Its router copies each job into a one-node pool, by the rules of a CE's default routes. It admits the IDTOKEN
# in $CE_TOKEN_FILE, and SciTokens for the subject `pilot` and the audience $CE_HOST from any issuer that you run
# at https://127.0.0.1:PORT with pki/host.pem. The queue `nowhere` is refused, and `unrouted` has no route.
# shellcheck shell=bash
PORT=${PORT:-19619}
source "$RECIPES/htcondor.sh"
PACKAGES+=(openssl ca-certificates)

configure_ce() {
    install -d -m 700 passwords.d
    install -d -o condor scitokens
    (umask 077 && openssl rand -hex 32 >passwords.d/POOL)
    echo 'SCITOKENS /^https:\/\/127\.0\.0\.1:[0-9]+,pilot$/ '"$JOB_USER" >mapfile
    cat >>condor_config <<CONF

NETWORK_HOSTNAME = localhost
TRUST_DOMAIN = localhost
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS, SCITOKENS
SEC_TOKEN_POOL_SIGNING_KEY_FILE = $DIR/passwords.d/POOL
SEC_SCITOKENS_CACHE = $DIR/scitokens
SCITOKENS_SERVER_AUDIENCE = localhost:$PORT
CERTIFICATE_MAPFILE = $DIR/mapfile
CERTIFICATE_MAPFILE_ASSUME_HASH_KEYS = True
AUTH_SSL_SERVER_CERTFILE = $DIR/pki/host.pem
AUTH_SSL_SERVER_KEYFILE = $DIR/pki/host.key
ALLOW_WRITE = *@localhost/127.0.0.1
CONF
    cat >>condor_config <<'CONF'
CONDOR_Q_ONLY_MY_JOBS = False
SHADOW_LAZY_QUEUE_UPDATE = False
SUBMIT_REQUIREMENT_NAMES = KnownQueue
SUBMIT_REQUIREMENT_KnownQueue = TARGET.queue =!= "nowhere"
SUBMIT_REQUIREMENT_KnownQueue_REASON = strcat("this CE has no queue ", TARGET.queue)

# As at a real CE, only a routed copy can run, and the route pays no heed to HTCondor's own requests.
START = TARGET.RoutedJob =?= True
DAEMON_LIST = $(DAEMON_LIST) JOB_ROUTER
JOB_ROUTER_NAME = htcondor-ce
JOB_ROUTER_POLLING_PERIOD = 1
JOB_ROUTER_ROUTE_NAMES = Pool
JOB_ROUTER_ROUTE_Pool @=end
  UNIVERSE vanilla
  REQUIREMENTS queue =!= "unrouted"
  SET RoutedJob True
  DELETE PeriodicRemove
  DELETE /^AuthToken/
  EVALSET RequestCpus xcount ?: 1
  EVALSET RequestMemory maxMemory ?: 2000
  EVALSET BatchQueue MY.queue ?: ""
  EVALSET BatchRuntime 60 * (maxWallTime ?: 4320)
  COPY BatchRuntime AllowedJobDuration
@end
CONF
}

start() {
    need_pki
    configure
    running master || configure_ce
    # HTCondor looks for the CA of a token's issuer only among the system's, so it gets a view of its own.
    local own_cas=() bundle=/etc/ssl/certs/ca-certificates.crt
    if unshare --mount true; then
        own_cas=(unshare --mount sh -c "mount --bind pki/ca.pem $bundle"' && exec "$@"' sh)
        publish CE_TAKES_SCITOKENS=1
    fi
    spawn master "${own_cas[@]}" condor_master -f
    wait_for pool_up
    (umask 077 && condor_token_create -identity "$JOB_USER@localhost" >idtoken)
    publish CE_HOST="localhost:$PORT" CE_TOKEN_FILE="$DIR/idtoken" CE_CA_FOLDER="$DIR/pki/certificates"
}
