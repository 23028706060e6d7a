import { randomUUID } from "node:crypto";
import { Injectable } from "@nestjs/common";
import type { Bus } from "lanebus";
import { InjectBus } from "lanebus/nestjs";
import { fromTypeOrm } from "lanebus/orm";
import { DataSource } from "typeorm";
import { Order } from "./entities";
import { OrderPlaced } from "./events";

@Injectable()
export class OrdersService {
  constructor(
    private readonly dataSource: DataSource,
    @InjectBus() private readonly bus: Bus,
  ) {}

  /** The outbox: the order and its event are committed together, or neither is. */
  place(sku: string, quantity: number, requestId?: string): Promise<Order> {
    const order = { id: randomUUID(), sku, quantity };
    return this.dataSource.transaction(async (manager) => {
      await this.bus.publish(OrderPlaced, order, { tx: fromTypeOrm(manager), correlationId: requestId });
      return manager.save(Order, { ...order, status: "placed" });
    });
  }
}
