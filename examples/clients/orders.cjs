// Sends an order as app1, and takes it as app2. Usage: node orders.cjs [PORT]

const mqtt = require("mqtt");

const url = `mqtt://127.0.0.1:${process.argv[2] ?? 1883}`;

/** @param {string} username */
function logIn(username) {
  return mqtt.connectAsync(url, { protocolVersion: 5, username, password: "s3cret" });
}

async function main() {
  const sender = await logIn("app1");
  // A refusal rejects this promise.
  await sender.publishAsync("$to/app2/orders", "2 coffees", { qos: 1 });
  console.log("stored");
  await sender.endAsync();

  const receiver = await logIn("app2");
  const taken = new Promise((resolve) => {
    receiver.handleMessage = (order, acknowledge) => {
      console.log(`${order.payload}, from ${order.properties?.userProperties?.["fp-sender"]}`);
      acknowledge(); // Only now does it leave the backlog.
      resolve(undefined);
    };
  });
  await receiver.subscribeAsync("orders", { qos: 1 });
  await taken;
  await receiver.endAsync();
}

main().catch((error) => {
  console.error(error.message);
  process.exit(1);
});
