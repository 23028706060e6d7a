import type { Counter, Histogram, Meter } from "@opentelemetry/api";

export const SCOPE = "lanebus";

/** In seconds, as the messaging conventions advise. */
const DURATIONS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10];
/** A backlog can be a day old. */
const LAGS = [0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600, 21_600, 86_400];

export interface Instruments {
  readonly sent: Counter;
  readonly sendDuration: Histogram;
  readonly consumed: Counter;
  readonly processDuration: Histogram;
  readonly lag: Histogram;
  readonly retries: Counter;
  readonly deadLetters: Counter;
}

export function createInstruments(meter: Meter): Instruments {
  const counter = (name: string, description: string): Counter =>
    meter.createCounter(name, { description, unit: "{message}" });
  const seconds = (name: string, description: string, explicitBucketBoundaries = DURATIONS): Histogram =>
    meter.createHistogram(name, { description, unit: "s", advice: { explicitBucketBoundaries } });
  return {
    sent: counter("messaging.client.sent.messages", "Events that publish or send tried to store."),
    sendDuration: seconds("messaging.client.operation.duration", "How long publish or send took."),
    consumed: counter(
      "messaging.client.consumed.messages",
      "Events given to a handler, however many attempts they took.",
    ),
    processDuration: seconds("messaging.process.duration", "How long a handler or a fallback ran."),
    lag: seconds("lanebus.lag", "How long an event had been due at its first attempt.", LAGS),
    retries: counter("lanebus.retries", "Attempts after an event's first."),
    deadLetters: counter("lanebus.dead_letters", "Dead letters stored."),
  };
}
