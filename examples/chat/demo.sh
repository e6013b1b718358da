#!/bin/sh
# alice has a phone and a laptop, and bob has a tablet. Each device is a persistent session,
# and is offline between its commands.
#
# First start the hub: ferrypost serve -c examples/chat/ferrypost.toml
set -eu

ferrypost=${FERRYPOST:-ferrypost}

# subscribe USER DEVICE OPTION...
subscribe() {
    user=$1 device=$2
    shift 2
    "$ferrypost" sub "me/$user/#" --persistent --verbose \
        -u "$user" -P s3cret --client-id "$device" "$@"
}

# join USER DEVICE: from now on, the hub keeps this device's messages.
join() {
    subscribe "$1" "$2" --timeout 200ms
}

# receive USER DEVICE COUNT
receive() {
    echo "$1's $2 receives:"
    subscribe "$1" "$2" --count "$3" --timeout 10s
}

# send USER DEVICE TOPIC MESSAGE
send() {
    echo "$1's $2 sends to $3: $4"
    "$ferrypost" pub "$3" "$4" --persistent -u "$1" -P s3cret --client-id "$2"
}

join alice phone
join alice laptop
join bob tablet

send alice phone chat/bob "Lunch at noon?"
receive bob tablet 1
send bob tablet chat/alice "See you there"
# The phone's session has had no echo of its own question, so the answer comes first.
receive alice phone 1
send alice phone read/bob "read up to: See you there"

# The laptop was away throughout. It gets the question, the answer and the read mark.
receive alice laptop 3
