"""Sends an order as app1, and takes it as app2. Usage: orders.py [PORT]"""

import sys
from queue import Queue

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

PORT = int(sys.argv[1]) if len(sys.argv) > 1 else 1883
answers: Queue[ReasonCode] = Queue()
orders: Queue[MQTTMessage] = Queue()


def wait_for_answer() -> None:
    reason = answers.get()
    if reason.is_failure:
        sys.exit(f"refused: {reason}")


def log_in(user: str) -> Client:
    client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5, manual_ack=True)
    client.username_pw_set(user, "s3cret")
    client.on_connect = lambda _c, _u, _flags, reason, _p: answers.put(reason)
    client.on_publish = lambda _c, _u, _id, reason, _p: answers.put(reason)
    client.on_subscribe = lambda _c, _u, _id, reasons, _p: answers.put(reasons[0])
    client.on_message = lambda _c, _u, order: orders.put(order)
    client.connect("127.0.0.1", PORT)
    client.loop_start()
    wait_for_answer()
    return client


sender = log_in("app1")
sender.publish("$to/app2/orders", "2 coffees", qos=1)
wait_for_answer()
print("stored")

receiver = log_in("app2")
receiver.subscribe("orders", qos=1)
wait_for_answer()
order = orders.get()
properties = dict(getattr(order.properties, "UserProperty", []))
print(f"{order.payload.decode()}, from {properties['fp-sender']}")
receiver.ack(order.mid, order.qos)  # Only now does it leave the backlog.

for client in (sender, receiver):
    client.disconnect()
    client.loop_stop()
