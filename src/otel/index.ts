import {
  type Attributes,
  context,
  type MeterProvider,
  metrics,
  ROOT_CONTEXT,
  type Span,
  SpanKind,
  SpanStatusCode,
  type Context as TraceContext,
  type TracerProvider,
  trace,
} from "@opentelemetry/api";
import type { BatchContext, Context, Middleware, OutgoingEvent } from "../index.ts";
import { type Abortable, watchAbort } from "../support/abort-watch.ts";
import type { Layer } from "../support/compose.ts";
import { explain, redact } from "../support/describe.ts";
import { bySite, deliveryOf } from "../support/instrumenting.ts";
import { aBoolean, anObject, checkOptions } from "../support/options.ts";
import { attributesOf, DESTINATION, deadLetterAttributes, spanName } from "./attributes.ts";
import { createInstruments, type Instruments, SCOPE } from "./instruments.ts";
import { readTraceparent, writeTraceparent } from "./traceparent.ts";

export { type GaugeOptions, observeStats } from "./gauges.ts";

export interface TelemetryOptions {
  /** Default: the global one. */
  tracerProvider?: TracerProvider;
  /** Default: the global one. */
  meterProvider?: MeterProvider;
  /** Puts each event's key on its spans. Default false, since a key may be personal data. */
  recordKeys?: boolean;
}

function errorTypeOf(error: unknown): string {
  if (!(error instanceof Error)) return "_OTHER";
  const { code } = error as { code?: unknown };
  return typeof code === "string" ? code : error.name === "Error" ? error.constructor.name : error.name;
}

function markFailed(span: Span, error: unknown): Attributes {
  const type = errorTypeOf(error);
  const message = explain(error);
  const stack = error instanceof Error && typeof error.stack === "string" && redact(error.stack);
  span.recordException({ name: type, message, ...(stack && { stack }) });
  span.setStatus({ code: SpanStatusCode.ERROR, message }).setAttribute("error.type", type);
  return { "error.type": type };
}

/** Runs `next` in the span. `record` gets the seconds that it took, and `measured` with the attributes of any failure. */
function within(
  span: Span,
  parent: TraceContext,
  next: () => Promise<void>,
  measured: Attributes,
  record: (seconds: number, attributes: Attributes) => void,
  attempt?: Abortable,
): Promise<void> {
  const startedAt = performance.now();
  let open = true;
  const end = (failure?: { error: unknown }): void => {
    if (!open) return;
    open = false;
    const attributes = failure ? { ...measured, ...markFailed(span, failure.error) } : measured;
    record((performance.now() - startedAt) / 1000, attributes);
    span.end();
  };
  // An aborted attempt has failed, whether its handler then returns, throws or hangs.
  if (attempt) watchAbort(attempt, (error) => end({ error }));
  return context.with(trace.setSpan(parent, span), next).then(
    () => end(),
    (error: unknown) => {
      end({ error });
      throw error;
    },
  );
}

/** Middleware that traces and measures a bus, by OpenTelemetry's messaging conventions. Put it first. */
export function telemetry(options: TelemetryOptions = {}): Middleware {
  checkOptions("telemetry()", options, { tracerProvider: anObject, meterProvider: anObject, recordKeys: aBoolean });
  const tracer = (options.tracerProvider ?? trace).getTracer(SCOPE);
  const counted = new WeakSet<object>();
  let made: { provider: MeterProvider; instruments: Instruments } | undefined;

  /** Unlike a tracer, a meter that was made before the SDK started stays dead. */
  function instruments(): Instruments {
    const provider = options.meterProvider ?? metrics.getMeterProvider();
    if (made?.provider !== provider) made = { provider, instruments: createInstruments(provider.getMeter(SCOPE)) };
    return made.instruments;
  }

  function identify(attributes: Attributes, { id, correlationId, key }: Context | OutgoingEvent): Attributes {
    attributes["messaging.message.id"] = id;
    attributes["messaging.message.conversation_id"] = correlationId;
    if (options.recordKeys && key !== undefined) attributes["lanebus.key"] = key;
    return attributes;
  }

  function countAttempt(ctx: Context, attributes: Attributes): void {
    const meters = instruments();
    if (ctx.attempt > 1) meters.retries.add(1, attributes);
    // The events of a batch that failed come again in smaller ones, still on their first attempt.
    if (ctx.attempt > 1 || counted.has(deliveryOf(ctx))) return;
    counted.add(deliveryOf(ctx));
    meters.consumed.add(1, attributes);
    const { lag } = ctx;
    if (lag !== undefined) meters.lag.record(lag / 1000, attributes);
  }

  function recordSend(seconds: number, attributes: Attributes): void {
    const { sent, sendDuration } = instruments();
    sent.add(1, attributes);
    sendDuration.record(seconds, attributes);
  }

  function recordProcess(seconds: number, attributes: Attributes): void {
    instruments().processDuration.record(seconds, attributes);
  }

  return {
    publish: bySite<Layer<OutgoingEvent>>((site) => (event, next) => {
      const active = context.active();
      const cause = trace.getSpanContext(active) ? undefined : readTraceparent(event.traceparent);
      const parent = cause ? trace.setSpanContext(active, cause) : active;
      const details = {
        kind: SpanKind.PRODUCER,
        attributes: identify(attributesOf(site, "publish", event.type), event),
      };
      const span = tracer.startSpan(`publish ${event.type}`, details, parent);
      event.traceparent = writeTraceparent(span.spanContext()) ?? event.traceparent;
      return within(span, parent, next, attributesOf(site, "publish", event.type), recordSend);
    }),

    handle: bySite<Layer<Context>>((site) => (ctx, next) => {
      const origin = readTraceparent(ctx.traceparent);
      // Never the active context, which is that of whatever happened to wake the consumer.
      const parent = origin ? trace.setSpanContext(ROOT_CONTEXT, origin) : ROOT_CONTEXT;
      const operation = ctx.failure ? "fallback" : "process";
      const measured = attributesOf(site, operation, ctx.type, ctx.group);
      const attributes = identify(attributesOf(site, operation, ctx.type, ctx.group), ctx);
      attributes[DESTINATION] = ctx.type;
      attributes["lanebus.attempt"] = ctx.attempt;
      if (!ctx.failure) countAttempt(ctx, measured);
      const details = { kind: SpanKind.CONSUMER, attributes, links: origin ? [{ context: origin }] : [] };
      const span = tracer.startSpan(spanName(operation, measured), details, parent);
      return within(span, parent, next, measured, recordProcess, ctx);
    }),

    handleBatch: bySite<Layer<BatchContext>>((site) => (batch, next) => {
      const { group, events } = batch;
      const type = events.every((each) => each.type === events[0]?.type) ? events[0]?.type : undefined;
      const measured = attributesOf(site, "process", type, group);
      const details = {
        kind: SpanKind.CONSUMER,
        attributes: { ...measured, [DESTINATION]: type, "messaging.batch.message_count": events.length },
        links: events.flatMap((ctx) => {
          const origin = readTraceparent(ctx.traceparent);
          return origin ? { context: origin, attributes: identify({}, ctx) } : [];
        }),
      };
      for (const ctx of events) countAttempt(ctx, attributesOf(site, "process", ctx.type, group));
      const span = tracer.startSpan(spanName("process", measured), details, ROOT_CONTEXT);
      return within(span, ROOT_CONTEXT, next, measured, recordProcess, batch);
    }),

    watch: bySite<NonNullable<Middleware["watch"]>>((site) => (group) => ({
      onDeadLetter({ type }, { reason }) {
        instruments().deadLetters.add(1, deadLetterAttributes(site, type, group, reason));
      },
    })),
  };
}
