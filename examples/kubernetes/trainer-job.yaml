# Trains on the set of examples/cartpole.yaml, in the default namespace. Put your own image below.
#   kubectl apply -f trainer-job.yaml
#   kubectl wait --for condition=Complete job/cartpole-trainer --timeout 5m
#   kubectl logs job/cartpole-trainer
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cartpole-trainer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cartpole-trainer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: envshard-trainer  # RELEASE-trainer
subjects:
  - {kind: ServiceAccount, name: cartpole-trainer}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cartpole-trainer
data:
  train.py: |
    """The cross-entropy method: each env tries one linear policy, and the best are kept."""

    import numpy as np

    import envshard

    rng = np.random.default_rng(0)
    mean, spread = np.zeros(4), np.ones(4)
    with envshard.connect("k8s://default/cartpole") as pool:
        envs = pool.vector(64)
        for generation in range(5):
            weights = rng.normal(mean, spread, (64, 4))
            returns, playing = np.zeros(64), np.ones(64, bool)
            obs, _ = envs.reset(seed=64 * generation)
            while playing.any():
                actions = ((obs * weights).sum(axis=1) > 0).astype(int)
                obs, reward, terminated, truncated, _ = envs.step(actions)
                returns += reward * playing
                playing &= ~(terminated | truncated)
            best = weights[returns.argsort()[-8:]]
            mean, spread = best.mean(axis=0), best.std(axis=0)
            print(f"generation {generation}: mean return {returns.mean():.0f}")
---
apiVersion: batch/v1
kind: Job
metadata:
  name: cartpole-trainer
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: cartpole-trainer
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: localhost/envshard:0.5.0
          command: [python, /opt/trainer/train.py]
          env:
            - name: ENVSHARD_TOKEN
              valueFrom:
                secretKeyRef: {name: cartpole-token, key: token}
          volumeMounts:
            - {name: code, mountPath: /opt/trainer}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: code
          configMap: {name: cartpole-trainer}
