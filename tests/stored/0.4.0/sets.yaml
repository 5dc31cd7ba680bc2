# Between them, these have every field. None gets a pod.
apiVersion: envshard.dev/v1alpha1
kind: EnvShardSet
metadata:
  name: stored-fixed
spec:
  shards: 0
  image: localhost/envs:1
  code: {digest: "0000000000000000000000000000000000000000000000000000000000000000", configMaps: [part-0], trialReset: true, requirements: requirements.txt}
  env:
    id: my_env:make
    kwargs: {size: 3, name: $a, nested: {list: [1, 2.5]}}
    clientKwargs: [size]
    replayable: false
    concurrency: 4
    snapshots: EveryStep
    reuse: false
    isolation: Process
    instanceMemory: 1Gi
  sandbox: {enabled: true, images: [ghcr.io/team/], hosts: ["*.example.org"], memory: 3Gi, disk: 2Gi}
  snapshotKeySecret: my-key
  slotsPerShard: 8
  slotsPerClient: 4
  startTimeoutSeconds: 100
  stepTimeoutSeconds: 20
  leaseSeconds: 30
  idleSeconds: 40
  drainSeconds: 50
  resources: {requests: {cpu: 500m}, limits: {memory: 1Gi}}
  podTemplate: {metadata: {labels: {team: rl}, annotations: {a: b}}, spec: {priorityClassName: low}}
  tls: {enabled: true, secretName: my-certificate}
  auth: {mode: None}
  gateway:
    enabled: true
    resources: {requests: {cpu: 100m}, limits: {memory: 1Gi}}
    podTemplate: {metadata: {labels: {team: rl}, annotations: {a: b}}, spec: {priorityClassName: low}}
---
apiVersion: envshard.dev/v1alpha1
kind: EnvShardSet
metadata:
  name: stored-scaled
spec:
  autoscale: {minShards: 0, maxShards: 3, scaleDownSeconds: 60}
  env: {id: CartPole-v1, vectorized: true, snapshots: Periodic}
  snapshotKeySecret: my-key
