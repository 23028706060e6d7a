export { type Abilities, type ConformanceCase, conformanceCases } from "./conformance/index.ts";
export type { DeadLetteredEvent, HandledEvent } from "./record.ts";
export { createTestBus, type TestBus, type TestBusOptions, type TestClock } from "./test-bus.ts";
