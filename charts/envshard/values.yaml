# The operator's image: build the repository's Dockerfile and push it where your nodes can pull it.
image:
  repository: localhost/envshard
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent

# The image of a set that names none. Default: the operator's. A running set takes a new image at
# its next edit.
shardImage: ""

# Pull secrets, as [{name: NAME}]: the operator's, and those that every shard and gateway gets.
# The shards' Secrets must exist in each set's namespace.
imagePullSecrets: []
shardImagePullSecrets: []

# The namespaces in which the operator acts and has rights. Default: all.
watchNamespaces: []

# False for a second release in one cluster, or where someone else installs the CRD.
installCRD: true

# The names of the sets whose token the ClusterRole RELEASE-remote-trainer may read. The role also
# grants the pod proxy, and exists only if this list is not empty.
remoteTrainerSets: []

# Refuses a new or changed podTemplate that names a service account, mounts its token or uses the
# host, except in a namespace labelled envshard.dev/allow-pod-overrides=true.
admission:
  enabled: true

# The requests of a shard or a gateway whose set has neither a request nor a limit for that resource.
# A busy shard uses a whole core.
shardRequests: {cpu: 100m, memory: 256Mi}
gatewayRequests: {cpu: 100m, memory: 256Mi}

# True on OpenShift, which gives each pod a user id of its own choice.
platformAssignsUser: false

# What the pods of a set with sandbox.enabled get, as in a Pod. Until one of these is set, such a
# set is Degraded. Copy files/envshard-sandbox.json to each node's /var/lib/kubelet/seccomp, and set
#   seccompProfile: {type: Localhost, localhostProfile: envshard-sandbox.json}
sandbox:
  seccompProfile: {}
  appArmorProfile: {}
  runtimeClassName: ""
  ownUsers: false  # True gives the pods hostUsers: false, which needs containerd 2.0 or CRI-O.

# A NetworkPolicy for each set's shards, and one for its gateway.
networkPolicy:
  enabled: false
  # Who may connect, beside the set's gateway and the operator. Default: the set's namespace.
  from:
    - podSelector: {}
  # With limitEgress, shards may connect only as the rules in egress allow.
  limitEgress: false
  egress: []

# A ConfigMap that Grafana's sidecar finds by these labels.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# A PrometheusRule, for the Prometheus Operator.
alerts:
  enabled: false
  labels: {}

# Has the Prometheus Operator scrape the shards, the gateways and the operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# For the operator's two pods, of which one acts. By default they prefer different nodes.
logLevel: info
podAnnotations: {}
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
