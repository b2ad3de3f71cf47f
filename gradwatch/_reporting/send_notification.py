"""A script that hands one message to Apprise. With no message, it prints the positions of the URLs that are bad.

It runs in a process of its own. Apprise and the HTTP libraries log URLs, draw from the global random generator
and can wait on a server for long; none of that may happen inside training.
"""

import json
import sys


def main() -> int:
    from apprise import Apprise, NotifyFormat, NotifyType

    order = json.loads(sys.stdin.readline())  # not to the end: a forked data loader may hold the pipe open
    services = Apprise()
    refused = [position for position, url in enumerate(order["urls"], 1) if not services.add(url)]
    if "body" not in order:
        print(json.dumps(refused))
        return 0
    sent = services.notify(order["body"], order["title"], NotifyType.FAILURE, body_format=NotifyFormat.TEXT)
    return 0 if sent else 1


if __name__ == "__main__":
    sys.exit(main())
