import assert from "node:assert/strict";
import type { Message } from "amqplib";
import fc from "fast-check";
import { it } from "vitest";
import { type DeadLetter, readLetter } from "../../src/consume/settle/dead-letter.ts";
import { createBus, memory, type Transport } from "../../src/index.ts";
import { until } from "../../src/testing/conformance/rig.ts";
import { externalOf } from "../../src/transports/eventstore/consume/entry.ts";
import { NatsEntry, stampOf } from "../../src/transports/nats/consume/entry.ts";
import { Header, Names } from "../../src/transports/nats/storage/names.ts";
import { OwnDelivery, returnsOf } from "../../src/transports/rabbitmq/storage/message.ts";
import { presentLetter } from "../../src/ui/present.ts";
import { aBody, aLetterNote, aNote, aNumber, anyJson, anyText, guardPrototypes, nearly, runs } from "./inputs.ts";

guardPrototypes();

const isTime = (time: unknown) => typeof time === "number" && !Number.isNaN(new Date(time).getTime());
const hex = (bytes: Uint8Array | string) => Buffer.from(bytes).toString("hex");

function assertWellFormed(letter: DeadLetter) {
  const { event, reason, error, attempts, failedAt } = letter;
  const texts = [
    event.id,
    event.type,
    event.source,
    event.key ?? "",
    reason,
    error.name,
    error.message,
    error.code ?? "",
  ];
  for (const text of texts) assert.equal(typeof text, "string");
  assert(Number.isSafeInteger(attempts) && attempts >= 0 && isTime(Date.parse(failedAt)));
  assert.equal(Object.getPrototypeOf(event.metadata), Object.prototype);
  JSON.stringify(presentLetter(letter, 100));
}

it("lists any stored bytes and note as a well-formed dead letter, bytes intact", () => {
  const property = fc.property(aBody, aLetterNote, (body, note) => {
    const { letter } = readLetter({ id: "1", body, note });
    assertWellFormed(letter);
    assert(body.equals(letter.body));
  });
  fc.assert(property, runs(1500));
});

function openBeside(transport: Transport) {
  return transport.open({ namespace: "default", service: "s", partitions: 1, retention: undefined, report() {} });
}

it("makes one dead letter of any delivery to a failing group, and can replay any letter", async () => {
  const deliveries = fc.array(fc.tuple(aBody, aNote, fc.boolean()), { minLength: 10, maxLength: 10 });
  const stored = fc.array(fc.tuple(aBody, aLetterNote), { minLength: 5, maxLength: 5 });
  const property = fc.asyncProperty(deliveries, stored, async (deliveries, stored) => {
    const transport = memory();
    await using bus = createBus({ transport, partitions: 1, hooks: { onError() {} } });
    const gate = { currentVersion: () => undefined, firstVersion: 1, gapTimeout: 5 };
    bus
      .group("g", { retry: { attempts: 2, delay: 1 }, breaker: false, parkKeys: false })
      .on("*", () => assert.fail("no"), gate);
    await bus.start();
    const other = await openBeside(transport);
    await using _ = { [Symbol.asyncDispose]: () => other.close() };
    await other.append(
      deliveries.map(([body, note, keyed], index) => {
        return {
          type: "fuzz",
          body,
          note,
          to: "g",
          partition: keyed ? 0 : undefined,
          delay: undefined,
          token: `${index}`,
        };
      }),
    );
    const letters = bus.deadLetters("g");
    // An event that is given a ttl may run out of it.
    const accountedFor = (count: number) => () => {
      const { dead = 0, expired = 0 } = bus.health().groups[0] ?? {};
      return dead + expired === count;
    };
    await until(accountedFor(deliveries.length), () => bus.health());
    const sent = deliveries.map(([body]) => hex(body));
    for (const letter of await letters.list()) {
      assertWellFormed(letter);
      assert(sent.includes(hex(letter.body)));
    }
    for (const [body, note] of stored) await other.deadLetters("g").add(body, note);
    assert.equal(await letters.count({ error: "\n" }), await letters.count());
    const replayed = await letters.replay("all");
    await until(accountedFor(deliveries.length + replayed), () => bus.health());
  });
  await fc.assert(property, runs(40));
});

it("keeps all the bytes of a RabbitMQ message, whatever its headers", () => {
  const value = fc.oneof(aNumber, anyJson).map((json) => JSON.parse(json));
  const names = ["lanebus-due", "lanebus-note", "lanebus-note-size", "x-delivery-count"];
  const headers = fc.option(fc.dictionary(fc.constantFrom(...names), value), { nil: undefined });
  const property = fc.property(aBody, headers, (content, headers) => {
    const message = { content, fields: { routingKey: "0.t", redelivered: true }, properties: { headers } } as Message;
    const { body, note, time } = new OwnDelivery(message);
    // Only a note that really leads the body may be cut from it.
    assert(body.equals(content) || (note?.startsWith("{") && hex(note) + hex(body) === hex(content)));
    assert(time === undefined || isTime(time));
    assert(returnsOf(message) >= 0);
  });
  fc.assert(property, runs(1000));
});

it("gives a route, a type and a time to any NATS message", () => {
  const property = fc.property(fc.array(anyText), fc.oneof(aNumber, anyText), anyText, (words, due, reply) => {
    stampOf(reply);
    const subject = ["lanebus.n.events", ...words].join(".");
    const headers = new Map([[Header.due, due]]) as never;
    const stamp = stampOf("$JS.ACK.stream.consumer.1.2.3.1772366400000000000.0");
    const entry = new NatsEntry({ subject, data: Buffer.of(), headers }, stamp, 0, new Names("n").addressOf(subject));
    assert(entry.route >= 0 && typeof entry.type === "string" && isTime(entry.time));
  });
  fc.assert(property, runs(1000));
});

it("can store the note of an Event Store event, whatever its metadata", () => {
  const property = fc.property(fc.oneof(nearly({ user: anyJson }), anyJson, anyText), (metaData) => {
    const { metadata, origin } = externalOf({ eventId: "1", streamId: "s", eventNumber: 0, metaData } as never);
    assert.equal(Object.getPrototypeOf(metadata), Object.prototype);
    assert.equal(JSON.parse(JSON.stringify(metadata)).$streamId, "s");
    assert.equal(JSON.parse(origin()).metaData, metaData);
  });
  fc.assert(property, runs(300));
});
