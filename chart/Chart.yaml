apiVersion: v2
name: longplay
description: The workers and servers of longplay, beside a Kafka cluster that you have
type: application
version: 0.3.0
kubeVersion: ">=1.28.0-0"
