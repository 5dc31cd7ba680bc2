# kubectl apply -f examples/cartpole.yaml
# kubectl wait --for condition=Ready ess/cartpole --timeout 5m
# envshard run k8s://default/cartpole
apiVersion: envshard.dev/v1alpha1
kind: EnvShardSet
metadata:
  name: cartpole
spec:
  shards: 4
  env:
    id: CartPole-v1
  resources:
    requests:
      cpu: 100m
      memory: 192Mi
