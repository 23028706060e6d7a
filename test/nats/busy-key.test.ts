import { expect, it } from "vitest";
import { Keyed, publishSteps, range, until } from "../../src/testing/conformance/rig.ts";
import { hasAtomicBatches } from "../../src/transports/nats/compat.ts";
import { scenariosOn } from "../scenarios/stage.ts";
import { Desk, numbers, usePostgres } from "../store/desk.ts";
import { launchNats } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";
import { expectBusyKeysPassRefusalsAndEachOther, expectRunStopsAtRefusal, limitEventSize, Padded } from "./busy-key.ts";
import { onOwnServer } from "./own-server.ts";

const SMALL_ACCOUNT = "accounts { A { jetstream { max_file: 500KB }, users: [{ user: a, password: p }] } }";

it("atomic batches are kept from servers that can panic on one", () => {
  const versions = ["2.11.17", "2.12.11", "2.12.12", "2.14.2", "2.14.3", "2.15.0"];
  const safe = versions.filter((version) => hasAtomicBatches({ nc: { info: { version } } } as never));
  expect(safe).toEqual(["2.12.12", "2.14.3", "2.15.0"]);
});

describeWith("postgres and nats-server", postgresPath && natsServerPath, "a busy key on NATS", () => {
  const scenario = scenariosOn(launchNats, "concurrent");
  const db = usePostgres();

  scenario("a run stops at an event that the stream refuses", ({ broker: { url }, namespace }) =>
    expectRunStopsAtRefusal(url, namespace, 3000, () => limitEventSize(url, namespace, 2000)),
  );

  onOwnServer(
    "a run stops at an event that the account refuses",
    { config: `${SMALL_ACCOUNT}\nno_auth_user: a` },
    ({ broker, namespace }) => expectRunStopsAtRefusal(broker.url, namespace, 600_000),
  );

  scenario("keeps its order past refused events and another publisher's", (stage) =>
    expectBusyKeysPassRefusalsAndEachOther(stage, stage.broker.url),
  );

  scenario("stores each event once and in order when the answers are lost", async (stage) => {
    const heard: number[] = [];
    await stage.instance((bus) => bus.group("g").on(Keyed, ({ n }) => heard.push(n)), { partitions: 1 });
    const proxy = await stage.proxy();
    const bus = await stage.instance(() => {}, { transport: stage.broker.transport(proxy.url) });
    proxy.hold(300);
    const publishing = publishSteps(bus, ["a"], 400);
    await until(() => proxy.heldText.includes(Keyed.type));
    proxy.resetClients();
    await publishing;
    await until(() => heard.includes(400));
    expect(heard).toEqual(range(400, 1));
  });

  scenario("the outbox holds the rows behind one that the broker has no room for", async ({ broker }) => {
    await using desk = await Desk.on(db.server, broker.transport());
    const heard = await desk.listen("g", { partitions: 1 });
    await limitEventSize(broker.url, desk.namespace, 2000);
    const bus = desk.bus();
    await desk.commit(async (tx) => {
      for (const n of range(100, 1))
        await bus.publish(Padded, { key: "a", n, pad: n === 40 ? "x".repeat(3000) : "" }, { tx });
    });
    await until(() => desk.errors.length > 0);
    await limitEventSize(broker.url, desk.namespace, -1);
    await desk.untilRelayed();
    await until(() => heard.length >= 100);
    expect(numbers(heard)).toEqual(range(100, 1));
  });
});
