apiVersion: v2
name: paddock
description: Serves a language model on CPU servers, from pinned workers
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep action before a stop.
kubeVersion: ">=1.30.0-0"
