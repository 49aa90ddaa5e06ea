from hs_assets_tests.support import tiny

TEMPLATE = tiny.TEMPLATE.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}",
)


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def say(role, content="", **more):
    return {"role": role, "content": content, **more}
