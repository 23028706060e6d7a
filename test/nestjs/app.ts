import type { ModuleMetadata } from "@nestjs/common";
import { Test } from "@nestjs/testing";
import { onTestFinished } from "vitest";
import { defineEvent, memory } from "../../src/index.ts";
import { LANEBUS, LanebusModule, type LanebusModuleOptions } from "../../src/nestjs/index.ts";
import { createTestBus } from "../../src/testing/index.ts";

export const Placed = defineEvent<{ id: string }>("order.placed", { key: ({ id }) => id });
export const Billed = defineEvent<{ id: string }>("bill.sent");

/** Starts an application on the test bus. */
export async function startApp({ imports = [], ...rest }: ModuleMetadata, options?: Partial<LanebusModuleOptions>) {
  const bus = createTestBus();
  onTestFinished(() => bus.stop());
  const app = await Test.createTestingModule({
    imports: [LanebusModule.forRoot({ transport: memory(), stopTimeout: 0, ...options }), ...imports],
    ...rest,
  })
    .overrideProvider(LANEBUS)
    .useValue(bus)
    .compile();
  await app.init();
  onTestFinished(() => app.close());
  const place = async (...ids: string[]) => {
    await Promise.all(ids.map((id) => bus.publish(Placed, { id }, { id })));
    await bus.settled();
  };
  return { app, bus, place };
}

export function gate() {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return { open, opened };
}
