"""Sends four messages through a node with paho-mqtt, and prints what arrives.

Usage: paho_round_trip.py URL PROTOCOL_LEVEL CA_FILE
"""

import queue
import sys
from urllib.parse import urlparse

import paho.mqtt.client as mqtt

DEADLINE_SECONDS = 30
MESSAGES = [("events/0", 0), ("events/1", 1), ("events/2", 2), ("$to/app2/orders", 1)]

url = urlparse(sys.argv[1])
protocol_level = int(sys.argv[2])
ca_file = sys.argv[3]


def log_in(user: str) -> mqtt.Client:
    client = mqtt.Client(
        mqtt.CallbackAPIVersion.VERSION2,
        client_id=user,
        protocol=mqtt.MQTTProtocolVersion(protocol_level),
        transport="websockets" if url.scheme in ("ws", "wss") else "tcp",
        # An automatic ack would race with the DISCONNECT that follows the last message.
        manual_ack=True,
    )
    client.username_pw_set(user, "s3cret")
    if url.scheme in ("mqtts", "wss"):
        client.tls_set(ca_file)
    answers = queue.Queue()
    client.on_connect = lambda _c, _u, _flags, code, _p: answers.put(code)
    client.connect(url.hostname, url.port)
    client.loop_start()
    code = answers.get(timeout=DEADLINE_SECONDS)
    if code.is_failure:
        sys.exit(f"{user} was refused: {code}")
    return client


events = queue.Queue()
receiver = log_in("app2")
receiver.on_subscribe = lambda _c, _u, _id, codes, _p: events.put(codes)
receiver.on_message = lambda _c, _u, message: events.put(message)
receiver.subscribe([("events/#", 2), ("orders", 1)])
if any(code.is_failure for code in events.get(timeout=DEADLINE_SECONDS)):
    sys.exit("a subscription was refused")

sender = log_in("app1")
for topic, qos in MESSAGES:
    sender.publish(topic, "hello", qos).wait_for_publish(DEADLINE_SECONDS)
    message = events.get(timeout=DEADLINE_SECONDS)
    print(message.topic, message.qos, message.payload.decode())
    receiver.ack(message.mid, message.qos)

for client in (sender, receiver):
    client.disconnect()
    client.loop_stop()
