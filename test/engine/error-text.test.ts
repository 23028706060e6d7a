import { runInNewContext } from "node:vm";
import { expect, it } from "vitest";
import { explain, messageOf, redact } from "../../src/support/describe.ts";
import { presentLetter } from "../../src/ui/present.ts";
import { Keyed, lettersOf, publishSteps, rig, started, tick, useRig } from "./rig.ts";

useRig();

it.each([
  "404 from https://shop.example/c?email=a@mail.example",
  "https://shop.example:8443/users/@me#a@b",
  "http://[::1]:8080/a@b",
  "at run (file:///app/node_modules/@acme/db/index.js:1:2)",
  "file:///C:/app/node_modules/@acme/db/index.js",
  "https://shop.example,a@mail.example",
  '<a href="https://shop.example">a@mail.example</a>',
  "s3://bucket/logo@2x.png",
  "ssh://git@code.example/shop.git",
  "postgres://app@db:5432/shop?application_name=a@b",
  '{"url":"postgres://db:5432/shop","to":"a@mail.example"}',
])("leaves %s as it is", (text) => {
  expect(redact(text)).toBe(text);
});

it.each([
  ["https://me:SECRET@shop.example/c?email=a@mail.example", "SECRET"],
  ["https://me:SECRET@shop.example/users/@me", "SECRET"],
  ["https://me:SECRET@shop.example", "a/b#c"],
  ["postgres://me:SECRET@db/shop?application_name=a@b", "12/p@ss?word"],
  ["postgres://me@server:SECRET@db/shop", "word"],
  ["postgres://me:SECRET@db/shop", "pa?x=1"],
  ["postgres://me:SECRET@db/shop", "pa');x"],
  ["redis://:SECRET@cache", "word"],
  ["nats://a:4222,nats://me:SECRET@b:4222,nats://SECRET@c", "word"],
  ["host=db password=SECRET user=me", "'two words'"],
])("hides only the secret in %s, when that is %s", (text, secret) => {
  expect(redact(text.replaceAll("SECRET", secret))).toBe(text.replaceAll("SECRET", "***"));
});

it("keeps an error's causes in its report, its stuck key and its dead letter", async () => {
  const refused = Object.assign(new Error("connect ECONNREFUSED amqp://me:s3cret@host"), { code: "ECONNREFUSED" });
  const error = new TypeError("fetch failed", { cause: refused });
  refused.cause = error;
  const bus = await started((bus) =>
    bus.group("g", { retry: { attempts: 2, delay: 1000 } }).on(Keyed, () => Promise.reject(error)),
  );
  await publishSteps(bus, ["a"], 1);
  await tick(10);
  const text = "fetch failed: connect ECONNREFUSED amqp://me:***@host";
  expect((await bus.stats()).groups[0].reports[0].stuck[0].error).toBe(text);
  await tick(2000);
  expect(rig.errors.map(({ message }) => message.endsWith(text))).toEqual([true, true]);
  const [letter] = await lettersOf(bus);
  expect(letter.error).toMatchObject({ name: "TypeError", message: "fetch failed" });
  expect(letter.error.cause).toEqual({ name: "Error", code: "ECONNREFUSED", message: text.slice(14) });
  expect(await bus.deadLetters("g").count({ error: "econnrefused" })).toBe(1);
  expect(presentLetter(letter, 100).error.message).toBe(text);
});

it("does not open a cause that is no error", () => {
  expect(explain(new Error("refused", { cause: { authorization: "Bearer s3cret" } }))).toBe("refused");
});

it("gives each address's refusal, also when the error is from another realm, as Node's are under Jest", () => {
  const source = `new AggregateError([new Error("refused by ::1"), new Error("refused by 127.0.0.1")])`;
  expect(messageOf(runInNewContext(source))).toBe("refused by ::1; refused by 127.0.0.1");
});
