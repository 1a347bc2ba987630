"""`longplay topics create`."""

from longplay.cli.display import as_json, say
from longplay.config.plan import Plan
from longplay.streams.rights import acls
from longplay.streams.topic_checks import inspect_topics, raise_errors
from longplay.streams.topics import Topics


def run_create(plan: Plan, json: bool) -> None:
    reports = inspect_topics(Topics(plan), create=True)
    if json:
        print(as_json({"topics": list(reports.values())}))
    for report in reports.values():
        if not json:
            partitions = f"{report.partitions} partition{'s' * (report.partitions > 1)}"
            print(f"{'created' if report.created else 'exists '}  {report.name} ({partitions})")
        for warning in report.warnings:
            say(f"Warning: {warning}")
    raise_errors(reports)


def show_layout(plan: Plan, json: bool) -> None:
    topics = Topics(plan)
    settings = plan.settings.topics
    layout = topics.layout(settings.shards)
    replication = settings.replication
    if json:
        listed = [
            {"name": each.name, "partitions": each.partitions, "replication": replication, "config": each.config}
            for each in layout
        ]
        return print(as_json({"topics": listed, "acls": acls(topics)}))
    print(f"Topics, with {f'a replication factor of {replication}' if replication else 'the default replication'}:")
    for topic in layout:
        print(f"  {topic.name} ({topic.partitions} partition{'s' * (topic.partitions > 1)})")
        print(f"    {' '.join(f'{key}={value}' for key, value in topic.config.items())}")
    print("ACLs, for the user of the workers, servers and commands:")
    for acl in acls(topics):
        print(f"  {', '.join(acl.operations)} on {acl.resource} {acl.name} ({acl.pattern})")
    return print("Whoever makes the topics also needs Create on them. Nothing was created.")
