export { type Abilities, type ConformanceCase, conformanceCases } from "./conformance/index.ts";
export { type MemoryStore, type MemoryStoreOptions, memoryStore } from "./memory-store/store.ts";
export type { Query } from "./memory-store/transaction.ts";
export type { DeadLetteredEvent, HandledEvent } from "./record.ts";
export { type StoreConformanceCase, storeConformanceCases } from "./store-conformance/index.ts";
export type { StoreUnderTest } from "./store-conformance/rig.ts";
export { createTestBus, type TestBus, type TestBusOptions, type TestClock } from "./test-bus.ts";
