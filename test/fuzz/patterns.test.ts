import assert from "node:assert/strict";
import fc from "fast-check";
import { expect, it } from "vitest";
import { checkPattern, isType } from "../../src/event/names.ts";
import { matcherOf, PatternMap } from "../../src/event/patterns.ts";
import { bindingKey, eventKey, groupKey } from "../../src/transports/rabbitmq/storage/names.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";
import { anyText, guardPrototypes, runs, SPECIAL_NAMES } from "./inputs.ts";

guardPrototypes();

/** Few letters, so that patterns often overlap. */
const words = fc.string({ unit: fc.constantFrom("a", "a", "b", ".", ":"), maxLength: 5 });
const aType = fc.oneof({ weight: 9, arbitrary: words.filter(isType) }, fc.constantFrom(...SPECIAL_NAMES));
const aPattern = fc.oneof(
  aType,
  fc.tuple(aType, fc.constantFrom(".*", ":*")).map((parts) => parts.join("")),
  fc.constantFrom("*", "a.*", "a:*", ":*"),
);

/** The reference. Nothing in a valid pattern is special to a regular expression, but "." and "*". */
const matches = (pattern: string, type: string) =>
  new RegExp(`^${pattern.replaceAll(".", "\\.").replace("*", ".*")}$`, "s").test(type);

it("picks the exact pattern, or else the longest that matches, in whatever order they were added", () => {
  const property = fc.property(fc.uniqueArray(aPattern), fc.oneof(aType, aType, anyText), (patterns, type) => {
    const map = new PatternMap<string>();
    for (const pattern of patterns) map.set(pattern, pattern);
    const matching = patterns.filter((pattern) => matches(pattern, type)).sort((a, b) => b.length - a.length);
    assert.equal(map.match(type), matching.find((pattern) => !pattern.endsWith("*")) ?? matching[0]);
    assert.equal(matcherOf(patterns)(type), matching.length > 0);
  });
  fc.assert(property, runs(3000));
});

it("says that patterns cover another only if they match all that it does", () => {
  const property = fc.property(fc.array(aPattern), aPattern, (patterns, other) => {
    // No pattern names a "z", so this type stands for all that the wildcard matches.
    const covered = patterns.some((pattern) => matches(pattern, other.replace("*", "z")));
    assert.equal(matcherOf(patterns)(other), covered);
  });
  fc.assert(property, runs(2000));
});

it("takes a text as a pattern exactly if the naming rules allow it", () => {
  const long = fc.tuple(fc.constantFrom("a", "a.", ":"), fc.constantFrom(74, 75, 149, 150, 100_000), anyText);
  const texts = fc.oneof(
    fc.string({ unit: fc.constantFrom(..."ab_-7.:*#> \né"), maxLength: 5 }),
    long.map(([unit, count, end]) => unit.repeat(count) + end),
    aPattern,
    anyText,
  );
  const property = fc.property(texts, (text) => {
    const wild = text === "*" || text.endsWith(".*") || text.endsWith(":*");
    const parts = (wild ? `${text.slice(0, -1)}x` : text).split(".");
    const valid = text.length <= 150 && parts.every((part) => part !== "" && !/[^A-Za-z0-9_:-]/.test(part));
    if (valid) checkPattern(text);
    else assert.throws(() => checkPattern(text), { code: "INVALID_NAME" });
  });
  fc.assert(property, runs(1000));
});

describeWith("rabbitmq-server", rabbitServerPath, "RabbitMQ", () => {
  it("routes by binding keys just what the patterns match", async ({ onTestFinished }) => {
    const server = await RabbitServer.launch();
    onTestFinished(() => server.dispose());
    const patterns = [...new Set(fc.sample(aPattern, runs(150)))];
    const types = [...new Set(fc.sample(aType, runs(600)))];
    await server.withChannel(async (channel) => {
      await channel.assertExchange("events", "topic");
      const heard = new Map<string, string[]>();
      for (const [index, pattern] of patterns.entries()) {
        const { queue } = await channel.assertQueue("", { exclusive: true });
        await channel.bindQueue(queue, "events", bindingKey([3, "*" as const][index % 2], pattern));
        await channel.bindQueue(queue, "events", "end");
        heard.set(pattern, []);
        await channel.consume(queue, (message) => heard.get(pattern)?.push(String(message?.content)), { noAck: true });
      }
      const publish = (key: string, text: string) => channel.publish("events", key, Buffer.from(text));
      for (const type of types) {
        publish(eventKey(3, type), type);
        publish(eventKey(undefined, type), `shared ${type}`);
        publish(groupKey(type, 3), `sent to the group ${type}`);
      }
      publish("end", "end");
      await expect
        .poll(() => [...heard.values()].every((texts) => texts.at(-1) === "end"), { timeout: 30_000 })
        .toBe(true);
      for (const [index, pattern] of patterns.entries()) {
        const matching = types.filter((type) => matches(pattern, type));
        const expected = matching.flatMap((type) => (index % 2 ? [type, `shared ${type}`] : type));
        expect(heard.get(pattern), pattern).toEqual([...expected, "end"]);
      }
    });
  });
});
