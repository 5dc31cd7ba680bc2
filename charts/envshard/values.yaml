# The operator's image: build the repository's Dockerfile and push it where your nodes can pull it.
image:
  repository: localhost/envshard
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent

# The image of a set that names none. Default: the operator's, so that an upgrade rolls those sets.
shardImage: ""

# Pull secrets, as [{name: NAME}]: the operator's, and those that every shard and gateway gets.
# The latter must exist in each set's namespace.
imagePullSecrets: []
shardImagePullSecrets: []

# The namespaces in which the operator acts and has rights. Default: all.
watchNamespaces: []

# False for a second release in one cluster, or where someone else installs the CRD.
installCRD: true

# The names of the sets whose token the ClusterRole RELEASE-remote-trainer may read. It also grants
# the pod proxy, and exists only if this list is not empty.
remoteTrainerSets: []

# Has the Prometheus Operator scrape every shard.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# For the operator's pod.
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
