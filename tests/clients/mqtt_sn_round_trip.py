"""Sends messages through a node with mqtt-sn-12, and prints what arrives.

Usage: mqtt_sn_round_trip.py HOST PORT
"""

import sys
import time

from mqttsn12.client.MqttSnClient import MqttSnClient, MqttSnListener

DEADLINE_SECONDS = 30


class Inbox(MqttSnListener):
    def __init__(self):
        self.count = 0

    def message_arrived(self, message):
        self.count += 1
        print(message.get_topic_name(), bytes(message.get_payload()).decode())


def connect(client_id, will_topic=None):
    client = MqttSnClient()
    client.set_client_id(client_id)
    client.set_timeout(DEADLINE_SECONDS)
    if will_topic:
        client.set_will(will_topic, "gone", 1, False)
    client.open(sys.argv[1], int(sys.argv[2]))
    client.send_connect()
    return client


def receive(count):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while inbox.count < count:
        if time.monotonic() > deadline:
            sys.exit("no message came")
        receiver.polling()
        time.sleep(0.005)


inbox = Inbox()
receiver = connect("receiver")
# This client never sends PUBACK, so it can only receive at QoS 0.
receiver.send_subscribe("events/#", 0, inbox)

sender = connect("sender", will_topic="events/will")
for qos in range(3):
    sender.send_publish(f"events/{qos}", b"hello", qos)
    receive(qos + 1)
sender.send_publish("events/long", b"x" * 300, 1)
receive(4)

# A second client with the same id takes the session, which publishes the will.
successor = connect("sender")
receive(5)

for client in (successor, receiver):
    client.send_disconnect()
    client.close()
