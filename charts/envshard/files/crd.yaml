apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: envshardsets.envshard.dev
  labels:
    # Raised by each release that adds a field. See templates/rollback-policy.yaml.
    envshard.dev/schema: "5"
  annotations:
    # Deleting the CRD would delete every set.
    helm.sh/resource-policy: keep
spec:
  group: envshard.dev
  scope: Namespaced
  names: {kind: EnvShardSet, plural: envshardsets, singular: envshardset, shortNames: [ess]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
        scale:
          specReplicasPath: .spec.shards
          statusReplicasPath: .status.shards
          labelSelectorPath: .status.selector
      additionalPrinterColumns:
        - {name: Env, type: string, jsonPath: .spec.env.id}
        - {name: Shards, type: integer, jsonPath: .status.wantedShards}
        - {name: Ready, type: integer, jsonPath: .status.readyShards}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - name: Message
          type: string
          priority: 1
          jsonPath: '.status.conditions[?(@.type=="Ready")].message'
      schema:
        openAPIV3Schema:
          description: A set of shards, each one pod, that serve instances of one environment.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: >-
                size(self.metadata.name) <= 52 && self.metadata.name.matches('^[a-z][-a-z0-9]*$')
              message: >-
                metadata.name must start with a letter and have at most 52 of a-z, 0-9 and "-"
                (no dot), since Services are named after it
          properties:
            spec:
              description: What to serve, and on how many shards.
              type: object
              required: [env]
              x-kubernetes-validations:
                - rule: has(self.shards) != has(self.autoscale)
                  message: >-
                    a set must have either spec.shards or spec.autoscale, and not both; to size an
                    autoscaled set, edit its minShards and maxShards, or deploy it with --shards
              properties:
                shards:
                  description: The number of pods. Each has one worker process, which uses one core.
                  type: integer
                  format: int32
                  minimum: 0
                  maximum: 10000
                autoscale:
                  description: In place of shards, has the operator size the set by its load.
                  type: object
                  required: [maxShards]
                  x-kubernetes-validations:
                    - rule: self.minShards <= self.maxShards
                      message: minShards must not be above maxShards
                  properties:
                    minShards:
                      description: The size of an idle set. At 0, a client wakes it.
                      type: integer
                      minimum: 0
                      maximum: 10000
                      default: 0
                    maxShards:
                      description: The most shards that the set may have.
                      type: integer
                      minimum: 1
                      maximum: 10000
                    scaleDownSeconds:
                      description: How long a shard must have been needless before it is removed.
                      type: integer
                      minimum: 1
                      maximum: 604800
                      default: 300
                code:
                  description: >-
                    A packed folder that the shards run in, as `envshard deploy` writes it.
                  type: object
                  required: [digest, configMaps]
                  properties:
                    digest:
                      description: The SHA-256 of the .tar.gz file, in hexadecimal.
                      type: string
                      pattern: '^[0-9a-f]{64}$'
                    configMaps:
                      description: The ConfigMaps whose keys "part" make up that file, in order.
                      type: array
                      minItems: 1
                      maxItems: 16
                      items: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
                    release:
                      description: The release of EnvShard that packed it.
                      type: string
                      maxLength: 64
                    trialReset:
                      description: Whether a shard must reset the env once before it is ready.
                      type: boolean
                    requirements:
                      description: The path in the folder of a requirements file for pip.
                      type: string
                      maxLength: 1024
                      pattern: '^[^\p{C}]+$'
                env:
                  description: The environment that every shard serves.
                  type: object
                  required: [id]
                  x-kubernetes-validations:
                    - rule: "!(has(self.concurrency) && has(self.vectorized) && self.vectorized)"
                      message: >-
                        concurrency cannot go with vectorized, since a native vector env steps all
                        its rows in one call
                    - rule: >-
                        !(has(self.isolation) && self.isolation == 'Process' &&
                        has(self.vectorized) && self.vectorized)
                      message: >-
                        isolation cannot go with vectorized, since a native vector env steps all
                        its rows in one call
                    - rule: >-
                        !has(self.instanceMemory) ||
                        (has(self.isolation) && self.isolation == 'Process')
                      message: >-
                        instanceMemory needs isolation Process, since the memory of instances that
                        share a process cannot be told apart
                  properties:
                    id:
                      description: >-
                        A Gymnasium id (CartPole-v1), module:id (ale_py:ALE/Pong-v5) or
                        module:callable (my_game:make_env).
                      type: string
                      maxLength: 512
                      pattern: '^[^\p{Z}\p{C}]+$'
                    kwargs:
                      description: The keyword arguments with which each instance is made.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      default: {}
                    kwargsJson:
                      description: >-
                        In place of kwargs, the same as JSON text, whose numbers and order
                        Kubernetes leaves alone.
                      type: string
                      maxLength: 100000
                    clientKwargs:
                      description: The names of the keyword arguments that a client may set.
                      type: array
                      maxItems: 256
                      items: {type: string, maxLength: 128, pattern: '^[\p{L}_][\p{L}\p{N}_]*$'}
                      default: []
                    replayable:
                      description: >-
                        Whether an episode may be rebuilt on another shard by running its actions
                        again. Set it to false for an env with effects outside itself.
                      type: boolean
                      default: true
                    vectorized:
                      description: >-
                        Whether the env is a native vector env, of which each shard makes one for
                        its share of a client's vector.
                      type: boolean
                    concurrency:
                      description: >-
                        How many env calls a shard runs at once. If unset, 1, or for an async env,
                        one for each slot.
                      type: integer
                      minimum: 1
                      maximum: 65536
                    snapshots:
                      description: >-
                        When envs are pickled, so that state which a replay cannot rebuild outlives
                        a pod. If unset, Auto, which chooses for each env.
                      type: string
                      enum: [Auto, Never, Periodic, EveryStep]
                    reuse:
                      description: >-
                        Whether an instance may serve several asyncio or JSON episodes. If unset,
                        true.
                      type: boolean
                    isolation:
                      description: >-
                        Whether each instance has a process of its own, so that a crash, a hang or
                        a leak costs one episode. If unset, None.
                      type: string
                      enum: [None, Process]
                    instanceMemory:
                      description: >-
                        The most that an isolated instance may hold, with its children, such as
                        2Gi. If unset, no limit.
                      type: string
                      maxLength: 16
                      pattern: &size '^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([KMGT]i|[MGT])$'
                sandbox:
                  description: What the env's sandboxes may do.
                  type: object
                  x-kubernetes-validations:
                    - rule: >-
                        (has(self.enabled) && self.enabled) ||
                        !(has(self.images) || has(self.hosts) || has(self.memory) ||
                        has(self.disk) || has(self.runtime))
                      message: the other fields of sandbox need sandbox.enabled
                  properties:
                    enabled:
                      description: >-
                        Whether the shards' pods get the profiles or the runtime class that the
                        chart names for sandboxes. If unset, false.
                      type: boolean
                    images:
                      description: >-
                        The repositories, or prefixes that end in /, of the images that a sandbox
                        may use. If unset, none.
                      type: array
                      maxItems: 256
                      items: {type: string, maxLength: 512, pattern: '^(\*|[-A-Za-z0-9._:/]+)$'}
                    hosts:
                      description: >-
                        The hosts that a sandbox with a network may reach: HOST or *.DOMAIN, with
                        or without :PORT, or * for any public address. If unset, none.
                      type: array
                      maxItems: 256
                      items: {type: string, maxLength: 260, pattern: '^[-A-Za-z0-9._:*\[\]]+$'}
                    memory:
                      description: The default and the most memory of a sandbox. If unset, 2Gi.
                      type: string
                      maxLength: 16
                      pattern: *size
                    disk:
                      description: The default and the most disk of a sandbox. If unset, 1Gi.
                      type: string
                      maxLength: 16
                      pattern: *size
                    runtime:
                      description: >-
                        GVisor gives each sandbox a kernel of its own, and saves its processes with
                        its files. If unset, Native.
                      type: string
                      enum: [Native, GVisor]
                snapshotKeySecret:
                  description: >-
                    A Secret whose "key" signs snapshots, for checkpoints that go to other sets
                    or clusters. If unset, the operator makes NAME-snapshot-key.
                  type: string
                  maxLength: 253
                  pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'
                image:
                  description: >-
                    An image that holds envshard and the env. If empty, the chart's shardImage,
                    or else the operator's own.
                  type: string
                  maxLength: 1024
                  pattern: '^[-A-Za-z0-9._:/@]*$'
                  default: ""
                slotsPerShard:
                  description: The most env instances that one shard holds.
                  type: integer
                  minimum: 1
                  maximum: 65536
                  default: 1024
                slotsPerClient:
                  description: >-
                    The most slots that one client holds on each shard. If unset, all.
                  type: integer
                  minimum: 1
                  maximum: 65536
                startTimeoutSeconds:
                  description: How long making one env instance may take.
                  type: integer
                  minimum: 1
                  maximum: 604800
                  default: 600
                stepTimeoutSeconds:
                  description: How long one env call may take before its worker is replaced.
                  type: integer
                  minimum: 1
                  maximum: 604800
                  default: 60
                leaseSeconds:
                  description: How long a shard keeps the slots of a client whose connection dropped.
                  type: integer
                  minimum: 1
                  maximum: 604800
                  default: 60
                idleSeconds:
                  description: How long an episode on the JSON routes lives without a call.
                  type: integer
                  minimum: 1
                  maximum: 604800
                  default: 900
                drainSeconds:
                  description: How long a leaving shard or gateway waits for its episodes.
                  type: integer
                  minimum: 0
                  maximum: 604800
                  default: 120
                resources: &resources
                  description: The envpod container's compute resources, as in a Pod.
                  type: object
                  default: {}
                  properties:
                    requests:
                      description: What the scheduler reserves, such as cpu and memory.
                      type: object
                      # Untyped, since int-or-string would refuse the 0.5 that a Pod takes.
                      additionalProperties: &quantity
                        x-kubernetes-preserve-unknown-fields: true
                        minimum: 0
                        pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$'
                    limits:
                      description: The most that the container may use.
                      type: object
                      additionalProperties: *quantity
                podTemplate: &podTemplate
                  description: >-
                    Merged over the generated pod template: maps by key, and containers, variables,
                    ports and volumes by name. The generated container is called envpod.
                  type: object
                  default: {}
                  properties:
                    metadata:
                      description: More labels and annotations for the pods.
                      type: object
                      properties:
                        labels:
                          description: More labels for the pods.
                          type: object
                          additionalProperties: {type: string}
                          x-kubernetes-validations:
                            - rule: "!('envshard.dev/set' in self || 'envshard.dev/gateway' in self)"
                              message: envshard.dev/set and envshard.dev/gateway are the operator's
                        annotations:
                          description: More annotations for the pods.
                          type: object
                          additionalProperties: {type: string}
                    spec:
                      description: Any part of a Pod's spec. A mistake shows in the set's status.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                tls:
                  description: Encryption of streams and JSON routes.
                  type: object
                  x-kubernetes-validations:
                    - rule: "!has(self.secretName) || !has(self.enabled) || self.enabled"
                      message: tls.secretName cannot go with tls.enabled false
                  properties:
                    enabled:
                      description: >-
                        True makes the shards and the gateway demand TLS, on all but their probes
                        and metrics, and false turns it off. If unset, k8s:// clients use it, and
                        plain text is answered too.
                      type: boolean
                    secretName:
                      description: >-
                        A Secret with tls.crt, tls.key and ca.crt, for the DNS name
                        NAME.NAMESPACE.svc. If unset, the operator makes and renews a certificate.
                      type: string
                      maxLength: 253
                      pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'
                auth:
                  description: Who may use the shards and the gateway.
                  type: object
                  default: {}
                  properties:
                    mode:
                      description: >-
                        Token demands the key "token" of the generated Secret NAME-token. None
                        admits anyone who can reach the pods.
                      type: string
                      enum: [Token, None]
                      default: Token
                gateway:
                  description: One address, NAME-gateway:8000, for HTTP clients of all the shards.
                  type: object
                  default: {}
                  properties:
                    enabled:
                      description: Whether to run the gateway.
                      type: boolean
                      default: false
                    resources: *resources
                    podTemplate: *podTemplate
            status:
              description: What the operator last saw.
              type: object
              # GitOps tools then take a new set as not yet handled, rather than as healthy.
              default: {observedGeneration: 0}
              properties:
                shards:
                  description: The number of shard pods, without those that are leaving.
                  type: integer
                  format: int32
                ca:
                  description: The certificate that clients verify the pods by, as PEM.
                  type: string
                release:
                  description: The release of its pods, unless spec.image names an image.
                  type: string
                wantedShards:
                  description: The number that spec.shards or the autoscaler asks for.
                  type: integer
                  format: int32
                lastResize:
                  description: Why wantedShards last changed.
                  type: object
                  properties:
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    time:
                      description: When it changed.
                      type: string
                      format: date-time
                readyShards:
                  description: The number of shards that take new episodes.
                  type: integer
                  format: int32
                selector:
                  description: The label selector of the shards' pods.
                  type: string
                observedGeneration:
                  description: The metadata.generation that this status is about.
                  type: integer
                  format: int64
                conditions:
                  description: Ready, Progressing and Degraded, of which exactly one is true.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type:
                        description: Ready, Progressing or Degraded.
                        type: string
                      status:
                        description: Whether the condition holds.
                        type: string
                        enum: ["True", "False", Unknown]
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause, for people.
                        type: string
                      observedGeneration:
                        description: The metadata.generation that this condition is about.
                        type: integer
                        format: int64
                      lastTransitionTime:
                        description: When the condition's status last changed.
                        type: string
                        format: date-time
