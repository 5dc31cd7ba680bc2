# Your own env in your own image. With your registry in place of localhost, here and below:
#   docker build --build-arg BASE=localhost/envshard:0.5.0 -t localhost/corridor:1 .
#   docker push localhost/corridor:1
#   kubectl apply -f set.yaml
apiVersion: envshard.dev/v1alpha1
kind: EnvShardSet
metadata:
  name: corridor
spec:
  shards: 1
  image: localhost/corridor:1
  env:
    id: corridor:Corridor
    kwargs: {length: 3}
    clientKwargs: [length]
