import { afterEach, beforeEach, expect, jest, test } from "@jest/globals";
import { Test, type TestingModule } from "@nestjs/testing";
import { LANEBUS, LANEBUS_OPTIONS } from "lanebus/nestjs";
import { createTestBus, type TestBus } from "lanebus/testing";
import { DataSource } from "typeorm";
import { AppModule } from "./app.module";
import { OrderConfirmed, OrderPlaced, OrderRefused } from "./events";
import { OrdersService } from "./orders.service";

function managerStandIn() {
  return {
    save: jest.fn(async (_entity: unknown, row: object) => row),
    decrement: jest.fn(async () => ({ affected: 1 })),
    update: jest.fn(async () => {}),
  };
}

let app: TestingModule;
let bus: TestBus;
let manager: ReturnType<typeof managerStandIn>;

beforeEach(async () => {
  bus = createTestBus();
  manager = managerStandIn();
  const dataSource = { transaction: (work: (tx: unknown) => unknown) => bus.transaction(() => work(manager)) };
  app = await Test.createTestingModule({ imports: [AppModule] })
    .overrideProvider(LANEBUS)
    .useValue(bus)
    .overrideProvider(LANEBUS_OPTIONS)
    .useValue({ stopTimeout: 0 })
    .overrideProvider(DataSource)
    .useValue(dataSource)
    .compile();
  await app.init();
});

afterEach(() => app.close());

async function place(): Promise<void> {
  await app.get(OrdersService).place("lamp", 2, "request-1");
  await bus.settled();
}

test("an order is confirmed, as part of the request that placed it", async () => {
  await place();
  expect(bus.published(OrderConfirmed)).toMatchObject([{ data: { sku: "lamp" }, correlationId: "request-1" }]);
});

test("an order for more than there is, is refused", async () => {
  manager.decrement.mockResolvedValue({ affected: 0 });
  await place();
  expect(bus.published().map(({ type }) => type)).toEqual([OrderPlaced.type, OrderRefused.type]);
});

test("an order that cannot be saved is never announced", async () => {
  manager.save.mockRejectedValue(new Error("disk full"));
  await expect(place()).rejects.toThrow("disk full");
  await bus.settled();
  expect(bus.published()).toEqual([]);
});

test("an event that arrives twice takes from the stock once", async () => {
  await place();
  const [{ id, data }] = bus.published(OrderPlaced);
  await bus.publish(OrderPlaced, data, { id });
  await bus.settled();
  expect(manager.decrement).toHaveBeenCalledTimes(1);
});

test("a failed attempt announces nothing, and its retry does", async () => {
  manager.update.mockRejectedValueOnce(new Error("deadlock"));
  await place();
  expect(bus.published(OrderConfirmed)).toEqual([]);
  await bus.clock.advance(60_000);
  expect(bus.published(OrderConfirmed)).toHaveLength(1);
});
