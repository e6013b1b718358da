#!/bin/sh
# Three subnets each have a relay and one UDP subscriber. Three events reach the hub, and four
# cross the links.
#
# First start the hub and the relays, as README.md shows.
set -eu

ferrypost=${FERRYPOST:-ferrypost}
hub=${HUB:-mqtt://127.0.0.1:1883}
subnet1=${SUBNET1:-mqtt-sn://127.0.0.1:1891}
subnet2=${SUBNET2:-mqtt-sn://127.0.0.1:1892}
subnet3=${SUBNET3:-mqtt-sn://127.0.0.1:1893}

# subscribe URL ARGUMENT...: the session is persistent, so its relay holds the filters between runs.
subscribe() {
    url=$1
    shift
    "$ferrypost" sub --url "$url" --client-id subscriber --persistent --verbose "$@"
}

subscribe "$subnet1" events/M --timeout 200ms
subscribe "$subnet2" events/N --timeout 200ms
subscribe "$subnet3" events/M events/Q --timeout 200ms

echo "The hub gets one event of each class: M, N and Q."
for class in M N Q; do
    "$ferrypost" pub --url "$hub" -u app1 -P s3cret "events/$class" "event of class $class"
done

echo "Subscriber 1 receives:"
subscribe "$subnet1" events/M --count 1 --timeout 10s
echo "Subscriber 2 receives:"
subscribe "$subnet2" events/N --count 1 --timeout 10s
echo "Subscriber 3 receives:"
subscribe "$subnet3" events/M events/Q --count 2 --timeout 10s
