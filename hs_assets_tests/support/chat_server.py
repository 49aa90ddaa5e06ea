"""A scripted chat server on loopback, and a recipe that asks it for answers."""

from hs_assets_tests.support.endpoint import endpoint


def choice(finish="stop", **message):
    return 200, {"choices": [{"finish_reason": finish, "message": message}]}


def chat(project, respond):
    """Return a server of the target whose answers come from `respond(body, headers)`."""
    models = 200, {"data": [{"id": "other"}, {"id": project.target.name}]}
    return endpoint(lambda path, headers, body: respond(body, headers) if body else models)


def echo(body):
    return choice(content=f"You said: {body['messages'][-1]['content']}")


def recipe(project, url, target=None, **answers):
    project.recipe(target=target, answers={"regenerate": True, "url": url, "wait_seconds": 5, **answers})
