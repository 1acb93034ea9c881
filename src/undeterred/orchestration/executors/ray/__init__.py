"""Run trials on a Ray cluster.

The supervisor never imports Ray. A driver takes over signals, writes to the terminal, blocks while
the head is away and then ends its whole process. So it has a process of its own, `driver`, which
holds a placement group for each allocation, with a `worker.AgentActor` on each of its nodes.
"""
