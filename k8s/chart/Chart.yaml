apiVersion: v2
name: verbatim
description: One Verbatim run as a KubeRay job
version: 0.1.0
