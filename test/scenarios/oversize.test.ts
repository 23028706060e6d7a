import { expect, it } from "vitest";
import { type Bus, type BusOptions, defineEvent } from "../../src/index.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { Keyed, keysNamed, publishSteps, Rig, until } from "../../src/testing/conformance/rig.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { Desk, usePostgres } from "../store/desk.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

const Text = defineEvent<string>("text", { key: () => "k0" });
const LIMIT = 57_344;

type Send = (bus: Bus, texts: string[]) => Promise<PromiseSettledResult<unknown>[]>;

const directly: Send = (bus, texts) => Promise.allSettled(texts.map((text) => bus.publish(Text, text)));

/** To the byte. RabbitMQ tells its limit only by refusing, and has its own test. */
async function expectExactLimit(rig: Rig, options: Partial<BusOptions>, send = directly) {
  const history = new History();
  const seen: string[] = [];
  let envelope = 0;
  const bus = await rig.instance((bus) => {
    const group = bus.group("g").on(Keyed, (step) => history.run(step));
    group.on(Text, (text, { raw }) => {
      const { data, body } = raw as Record<string, Uint8Array>;
      envelope ||= (data ?? body).length;
      seen.push(text);
    });
  }, options);
  await send(bus, [""]);
  await until(() => envelope > 0);
  const room = LIMIT - envelope;
  const largest = `é${"x".repeat(room - 2)}`;
  const tooLarge = [`${largest}x`, "é".repeat(room), "x".repeat(10 * LIMIT)];
  const keys = keysNamed(5);
  const [results] = await Promise.all([send(bus, [largest, ...tooLarge, "after"]), publishSteps(bus, keys, 40)]);
  expect(results).toMatchObject([
    { status: "fulfilled" },
    ...tooLarge.map((text) => {
      const message = expect.stringMatching(`is ${envelope + Buffer.byteLength(text)} bytes.* is ${LIMIT}\\.`);
      return { reason: { code: "EVENT_TOO_LARGE", message } };
    }),
    { status: "fulfilled" },
  ]);
  await until(() => seen.includes("after") && history.count >= 200);
  history.assertExact(keys, 40);
  expect(seen.map((text) => (text === largest ? "largest" : text.slice(0, 9)))).toEqual(["", "largest", "after"]);
  expect(rig.errors).toEqual([]);
}

describeWith("nats-server", natsServerPath, "a low max_payload on NATS", () => {
  it("takes the largest event, and refuses one byte more without harm to others", async ({ onTestFinished }) => {
    // An eighth of it is left for a dead letter's note.
    const server = await NatsServer.launch(`max_payload: ${(LIMIT / 7) * 8}`);
    onTestFinished(() => server.dispose());
    await using rig = new Rig(nats(server.url));
    await expectExactLimit(rig, {});
  });
});

describeWith("postgres", postgresPath, "a low maxEventSize on PostgreSQL", () => {
  const db = usePostgres();

  it("takes the largest event, and refuses one byte more without harm to others", async () => {
    await using rig = new Rig(postgres(db.server.url));
    await expectExactLimit(rig, { maxEventSize: LIMIT });
  });

  it("does so through the outbox, where the rest of the transaction commits", async () => {
    await using desk = new Desk(db.server.url, postgres(db.server.url));
    await expectExactLimit(desk, { maxEventSize: LIMIT }, (bus, texts) =>
      desk.commit((tx) => Promise.allSettled(texts.map((text) => bus.publish(Text, text, { tx })))),
    );
    await desk.untilRelayed();
    expect(await desk.count("lanebus.outbox")).toBe(0);
  });
});
