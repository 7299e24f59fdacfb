apiVersion: v2
name: cgwarden
description: Keeps the cgroup settings of pods at their wanted values, and reports OOM kills
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
