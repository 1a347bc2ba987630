"""This module runs `longplay topics create`."""

from longplay.cli.display import as_json, say
from longplay.cli.text import counted
from longplay.config.plan import Plan
from longplay.streams.namespace.rights import acls
from longplay.streams.namespace.topic_checks import inspect_topics, raise_errors
from longplay.streams.namespace.topics import Topics


def run_create(plan: Plan, json: bool) -> None:
    reports = inspect_topics(Topics(plan), create=True)
    if json:
        print(as_json({"topics": list(reports.values())}))
    for report in reports.values():
        if not json:
            state = "created" if report.created else "exists "
            print(f"{state}  {report.name} ({counted(report.partitions, 'partition')})")
        for warning in report.warnings:
            say(f"Warning: {warning}")
    raise_errors(reports)


def show_layout(plan: Plan, json: bool) -> None:
    """Prints the topics and the ACLs that the settings need, and creates nothing."""
    topics = Topics(plan)
    settings = plan.settings.topics
    layout = topics.layout(settings.shards)
    replication = settings.replication
    if json:
        listed = [
            {"name": each.name, "partitions": each.partitions, "replication": replication, "config": each.config}
            for each in layout
        ]
        print(as_json({"topics": listed, "acls": acls(topics)}))
        return
    replicas = f"a replication factor of {replication}" if replication else "the default replication"
    print(f"Topics, with {replicas}:")
    for topic in layout:
        print(f"  {topic.name} ({counted(topic.partitions, 'partition')})")
        config = " ".join(f"{key}={value}" for key, value in topic.config.items())
        print(f"    {config}")
    print("ACLs, for the user of the workers, servers and commands:")
    for acl in acls(topics):
        print(f"  {', '.join(acl.operations)} on {acl.resource} {acl.name} ({acl.pattern})")
    print("Whoever makes the topics also needs Create on them. Nothing was created.")
