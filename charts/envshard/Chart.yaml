apiVersion: v2
name: envshard
description: An operator that runs reinforcement-learning environments as a service
type: application
version: 0.5.0
appVersion: 0.5.0
kubeVersion: ">=1.29.0-0"
