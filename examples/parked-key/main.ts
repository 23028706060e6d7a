// A dead letter parks its key, and a replay or a drop frees it. Run: npx tsx <this file>
import { setTimeout as sleep } from "node:timers/promises";
import { createBus, defineEvent, memory, PermanentError } from "lanebus";

interface Entry {
  account: string;
  number: number;
  currency: string;
}

const EntryPosted = defineEvent<Entry>("entry.posted", { key: (entry) => entry.account });
const SECOND_CURRENCY = { ann: "EUR", bob: "CHF", cat: "???" };

const currencies = new Set(["EUR"]);
const booked: Entry[] = [];
const bus = createBus({ transport: memory(), hooks: { onError() {} } });
bus.group("ledger").on(EntryPosted, (entry) => {
  if (!currencies.has(entry.currency)) throw new PermanentError(`unknown currency ${entry.currency}`);
  booked.push(entry);
});

async function showWhenIdle(title: string): Promise<void> {
  while ((await bus.stats()).groups.some(({ backlog }) => backlog > 0)) await sleep(20);
  const accounts = Object.keys(SECOND_CURRENCY).map((name) => {
    const numbers = booked.filter(({ account }) => account === name).map(({ number }) => number);
    return `${name} ${numbers.join(" ")}`;
  });
  console.log(`${title}: ${accounts.join(", ")}`);
}

await bus.start();
for (const [account, second] of Object.entries(SECOND_CURRENCY)) {
  for (const number of [1, 2, 3, 4]) {
    await bus.publish(EntryPosted, { account, number, currency: number === 2 ? second : "EUR" });
  }
}
await showWhenIdle("Booked");

const letters = bus.deadLetters("ledger");
for (const { event, error, behind } of await letters.list({ parked: true })) {
  console.log(`${event.key} is parked, with ${behind} entries behind it: ${error.message}`);
}

// The cause is put right, so the entry runs in its place.
currencies.add("CHF");
await letters.replay({ key: "bob" });
await showWhenIdle("After the replay");

// This one can never be booked, so the account goes on without it.
await letters.drop({ key: "cat" });
await showWhenIdle("After the drop");

await bus.stop();
