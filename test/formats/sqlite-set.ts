/** What the SQLite fixture holds beside the parked keys: a row in each of the other tables, in a second namespace. */
import assert from "node:assert/strict";
import { type Bus, createBus, type Transport } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { Keyed, Loose, type Step, until } from "../../src/testing/conformance/rig.ts";
import { sqlite } from "../../src/transports/sqlite/index.ts";

const OPTIONS = { namespace: "Rest", service: "checkout", partitions: 1, hooks: { onError() {} } };
const DELAY = 1000;

const step = (key: string): Step => ({ key, n: 1 });

function define(bus: Bus, heard: string[], hangs?: string) {
  bus.group("inbox", { inbox: true }).on("step.*", async (data, { signal }) => {
    heard.push((data as Step).key);
    if ((data as Step).key === hangs) await sleep(600_000, signal);
  });
  bus
    .saga<string>("saga")
    .on(Keyed, ({ key }, ctx) => {
      ctx.state = `state of ${key}`;
      ctx.setTimer("later", DELAY);
    })
    .onTimer("later", (ctx) => void heard.push(ctx.state as string));
  bus.schedule("yearly", { cron: "0 0 1 1 *" }, Loose, () => step("tick"));
}

export async function fillRest(path: string) {
  const transport = sqlite(path);
  const heard: string[] = [];
  await using bus = createBus({ transport, ...OPTIONS });
  define(bus, heard, "claimed");
  await bus.start();
  await transport.store.transaction((tx) => bus.send("nobody", Loose, step("refused"), { tx }));
  await until(async () => (await bus.refused().list()).length === 1);
  await bus.publish(Loose, step("claimed"));
  await bus.publish(Keyed, step("größe"), { id: "handled", dedupe: "once" });
  await until(async () => heard.length === 2 && (await bus.inspect("saga", "größe")));
  await bus.publish(Loose, step("delayed"), { delay: DELAY });
  await transport.store.transaction((tx) => bus.publish(Loose, step("outbox"), { tx, delay: DELAY }));
  await bus.stop({ timeout: 0 });
  assert.deepEqual(heard.sort(), ["claimed", "größe"]);
}

export async function expectRestOpens(transport: Transport) {
  const heard: string[] = [];
  await using bus = createBus({ transport, ...OPTIONS });
  const refused = (await bus.refused().list()).map(({ event, error }) => [event.data, error.code]);
  assert.deepEqual(refused, [[step("refused"), "UNKNOWN_GROUP"]]);
  assert.deepEqual(
    (await bus.schedules()).map(({ name }) => name),
    ["yearly"],
  );
  assert.deepEqual(await bus.publish(Keyed, step("größe"), { dedupe: "once" }), { id: "handled", duplicate: true });
  await bus.publish(Keyed, step("größe"), { id: "handled" });
  define(bus, heard);
  await bus.start();
  const owed = () => heard.filter((key) => key !== "tick").sort();
  await until(() => owed().length >= 4 && bus.health().groups[0]?.duplicates, owed);
  assert.deepEqual(owed(), ["claimed", "delayed", "outbox", "state of größe"]);
}
