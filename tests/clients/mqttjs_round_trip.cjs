// Sends four messages through a node with MQTT.js, and prints what arrives.
//
// Usage: node mqttjs_round_trip.cjs URL PROTOCOL_LEVEL CA_FILE

const { once } = require("node:events");
const { readFileSync } = require("node:fs");
const mqtt = require("mqtt");

const MESSAGES = [
  ["events/0", 0],
  ["events/1", 1],
  ["events/2", 2],
  ["$to/app2/orders", 1],
];

const [url, protocolLevel, caFile] = process.argv.slice(2);

function logIn(user) {
  return mqtt.connectAsync(url, {
    clientId: user,
    username: user,
    password: "s3cret",
    protocolId: protocolLevel === "3" ? "MQIsdp" : "MQTT",
    protocolVersion: Number(protocolLevel),
    ca: readFileSync(caFile),
    reconnectPeriod: 0,
  });
}

async function main() {
  const receiver = await logIn("app2");
  await receiver.subscribeAsync({ "events/#": { qos: 2 }, orders: { qos: 1 } });

  const sender = await logIn("app1");
  for (const [topic, qos] of MESSAGES) {
    const arrival = once(receiver, "message");
    await sender.publishAsync(topic, "hello", { qos });
    const [, , packet] = await arrival;
    console.log(`${packet.topic} ${packet.qos} ${packet.payload}`);
  }

  await sender.endAsync();
  await receiver.endAsync();
}

main();
