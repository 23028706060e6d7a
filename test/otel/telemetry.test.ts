import { metrics, SpanKind, SpanStatusCode } from "@opentelemetry/api";
import * as names from "@opentelemetry/semantic-conventions/incubating";
import { expect, it, onTestFinished } from "vitest";
import { type Middleware, memory } from "../../src/index.ts";
import { telemetry } from "../../src/otel/index.ts";
import { readTraceparent } from "../../src/otel/traceparent.ts";
import { Rig, until } from "../../src/testing/conformance/rig.ts";
import { createTestBus } from "../../src/testing/index.ts";
import { Keyed, Loose, publishSteps } from "../engine/rig.ts";
import { sdk } from "./sdk.ts";

const step = { key: "a", n: 1 };

function testBus(middleware: Middleware | Middleware[]) {
  const bus = createTestBus({ middleware });
  onTestFinished(() => bus.stop());
  return bus;
}

it("joins one trace across three services, by the conventions' names", async () => {
  const { middleware, tracer, spans } = sdk();
  const rig = new Rig(memory());
  onTestFinished(() => rig[Symbol.asyncDispose]());
  await rig.instance((bus) => bus.group("orders").on(Keyed, (data, ctx) => ctx.publish(Loose, data)), { middleware });
  await rig.instance((bus) => bus.group("mail").on(Loose, () => tracer.startSpan("smtp").end()), { middleware });
  const { id } = await tracer.startActiveSpan("request", (span) =>
    rig
      .bus({ middleware })
      .publish(Keyed, step)
      .finally(() => span.end()),
  );
  await until(() => spans().length === 6);

  const order = [
    "request",
    "publish step.keyed",
    "process step.keyed",
    "publish step.loose",
    "process step.loose",
    "smtp",
  ];
  const chain = order.map((name) => spans(name)[0]);
  expect(chain.slice(1).map((span) => span?.parentSpanContext?.spanId)).toEqual(
    chain.slice(0, -1).map((span) => span?.spanContext().spanId),
  );
  expect(new Set(chain.map((span) => span?.spanContext().traceId)).size).toBe(1);
  const [, publish, process] = chain;
  expect([publish?.kind, process?.kind]).toEqual([SpanKind.PRODUCER, SpanKind.CONSUMER]);
  expect(publish?.attributes[names.ATTR_MESSAGING_OPERATION_TYPE]).toBe(names.MESSAGING_OPERATION_TYPE_VALUE_SEND);
  expect(process?.links.map((link) => link.context.spanId)).toEqual([publish?.spanContext().spanId]);
  expect(process?.attributes).toEqual({
    [names.ATTR_MESSAGING_SYSTEM]: "lanebus",
    [names.ATTR_MESSAGING_OPERATION_NAME]: "process",
    [names.ATTR_MESSAGING_OPERATION_TYPE]: names.MESSAGING_OPERATION_TYPE_VALUE_PROCESS,
    [names.ATTR_MESSAGING_DESTINATION_NAME]: "step.keyed",
    [names.ATTR_MESSAGING_CONSUMER_GROUP_NAME]: "orders",
    [names.ATTR_MESSAGING_MESSAGE_ID]: id,
    [names.ATTR_MESSAGING_MESSAGE_CONVERSATION_ID]: id,
    "lanebus.attempt": 1,
  });
});

it("measures duration, lag, retries and dead letters, and keeps passwords out of spans", async () => {
  const { middleware, spans, points } = sdk();
  const bus = testBus(middleware);
  const error = new Error("no way into postgres://u:secret@db");
  error.stack += "\nCaused by: amqp://u:secret@broker";
  bus.group("g", { retry: { attempts: 3 } }).on(Keyed, () => Promise.reject(error));
  await bus.setup();
  await bus.publish(Keyed, step, { delay: 60_000 });
  await bus.clock.advance(67_000);
  await bus.start();
  await bus.clock.advance(1000);

  expect(await points(names.METRIC_MESSAGING_CLIENT_SENT_MESSAGES)).toMatchObject([{ value: 1 }]);
  expect(await points(names.METRIC_MESSAGING_CLIENT_OPERATION_DURATION)).toMatchObject([{ value: { count: 1 } }]);
  expect(await points(names.METRIC_MESSAGING_CLIENT_CONSUMED_MESSAGES)).toMatchObject([{ value: 1 }]);
  expect(await points(names.METRIC_MESSAGING_PROCESS_DURATION)).toMatchObject([
    { attributes: { "error.type": "Error" }, value: { count: 3 } },
  ]);
  expect(await points("lanebus.lag")).toMatchObject([{ value: { count: 1, sum: 7 } }]);
  expect(await points("lanebus.retries")).toMatchObject([{ value: 2 }]);
  expect(await points("lanebus.dead_letters")).toMatchObject([
    { attributes: { "messaging.consumer.group.name": "g", "lanebus.reason": "failed" }, value: 1 },
  ]);
  expect(spans("process").map(({ status }) => status.code)).toEqual(Array(3).fill(SpanStatusCode.ERROR));
  expect(JSON.stringify(spans().map(({ status, events }) => [status, events]))).not.toContain("secret");
});

it("marks a timeout as a failure though the handler returns, and gives the fallback its own span", async () => {
  const { middleware, spans } = sdk({ recordKeys: true });
  const bus = testBus(middleware);
  bus
    .group("g", { timeout: 100, retry: { attempts: 1 }, fallback() {} })
    .on(Keyed, (_, { signal }) => bus.clock.sleep(9000, signal));
  await bus.start();
  await bus.publish(Keyed, step);
  await bus.clock.advance(100);
  expect(spans("process")).toMatchObject([{ attributes: { "error.type": "HANDLER_TIMEOUT", "lanebus.key": "a" } }]);
  expect(spans("fallback")).toMatchObject([{ status: { code: SpanStatusCode.UNSET } }]);
});

it("gives a batch one span, with a link to each publish", async () => {
  const { middleware, spans } = sdk();
  const bus = testBus(middleware);
  bus.group("g").onBatch(Keyed, () => {}, { size: 3 });
  await bus.start();
  await publishSteps(bus, ["a"], 3);
  await bus.settled();
  const [span, ...others] = spans("process step.keyed");
  expect([span?.attributes[names.ATTR_MESSAGING_BATCH_MESSAGE_COUNT], span?.parentSpanContext, others]).toEqual([
    3,
    undefined,
    [],
  ]);
  expect(span?.links.map((link) => link.context.spanId)).toEqual(
    spans("publish").map((each) => each.spanContext().spanId),
  );
});

it("counts the events of a batch that is split once each", async () => {
  const { middleware, points } = sdk();
  const bus = testBus(middleware);
  let calls = 0;
  bus.group("g").onBatch(Keyed, () => (calls++ === 0 ? Promise.reject(new Error("no")) : undefined), { size: 4 });
  await bus.start();
  await publishSteps(bus, ["a", "b"], 2);
  await bus.settled();
  expect(calls).toBeGreaterThan(1);
  expect(await points(names.METRIC_MESSAGING_CLIENT_CONSUMED_MESSAGES)).toMatchObject([{ value: 4 }]);
  expect(await points("lanebus.lag")).toMatchObject([{ value: { count: 4 } }]);
});

it("names each bus's own server, though they share the middleware", async () => {
  const { middleware, spans, points } = sdk();
  for (const address of ["one", "two"]) {
    await using rig = new Rig({ ...memory(), server: { address, port: 1 } });
    const bus = await rig.instance((bus) => bus.group("g").on(Keyed, () => {}), { middleware });
    await bus.publish(Keyed, step);
    await until(() => bus.health().groups[0]?.handled === 1);
  }
  const at = (address: string) => ({
    attributes: { [names.ATTR_SERVER_ADDRESS]: address, [names.ATTR_SERVER_PORT]: 1 },
  });
  for (const found of [
    spans("publish"),
    spans("process"),
    await points(names.METRIC_MESSAGING_CLIENT_SENT_MESSAGES),
    await points(names.METRIC_MESSAGING_PROCESS_DURATION),
  ])
    expect(found).toMatchObject([at("one"), at("two")]);
});

it("passes a trace on with no SDK, and finds one that starts later", async () => {
  const traceparent = `00-${"a".repeat(32)}-${"b".repeat(16)}-01`;
  const upstream: Middleware = {
    publish: (event, next) => Object.assign(event, !event.causationId && { traceparent }) && next(),
  };
  const bus = testBus([upstream, telemetry()]);
  bus.group("g").on(Keyed, (data, ctx) => ctx.publish(Loose, data));
  await bus.start();
  await bus.publish(Keyed, step);
  await bus.settled();
  expect(bus.published(Loose)).toMatchObject([{ traceparent }]);

  const { meterProvider, points } = sdk();
  metrics.setGlobalMeterProvider(meterProvider);
  onTestFinished(() => metrics.disable());
  await bus.publish(Loose, step);
  expect(await points("messaging.client.sent.messages")).toMatchObject([{ value: 1 }]);
});

it("ignores a traceparent that is not valid", () => {
  const ids = `${"a".repeat(32)}-${"b".repeat(16)}-01`;
  for (const text of ["", "junk", `ff-${ids}`, `00-${ids}-more`, `00-${ids.replaceAll("a", "0")}`])
    expect(readTraceparent(text)).toBeUndefined();
  expect(readTraceparent(`01-${ids}-more`)?.traceFlags).toBe(1);
});
