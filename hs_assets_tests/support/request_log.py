"""A gateway's log of requests."""


def request_log(conversations, turns, question="Question"):
    """Return a row for each request, with the conversations interleaved. Its id is `<conversation-turn>`."""
    histories = [[] for _ in range(conversations)]
    rows = []
    for turn in range(turns):
        for number, history in enumerate(histories):
            history.append({"role": "user", "content": f"{question} {number}-{turn}?"})
            answer = {"role": "assistant", "content": f"Answer {number}-{turn} is here."}
            exchange = {"request": {"messages": list(history)}, "response": {"choices": [{"message": answer}]}}
            rows.append({"id": f"<{number}-{turn}>", **exchange})
            history.append(answer)
    return rows
