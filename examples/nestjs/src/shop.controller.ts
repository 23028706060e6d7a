import {
  BadRequestException,
  Body,
  Controller,
  Get,
  Headers,
  NotFoundException,
  Param,
  ParseUUIDPipe,
  type PipeTransform,
  Post,
  Put,
} from "@nestjs/common";
import { DataSource } from "typeorm";
import { z } from "zod";
import { Order, Stock } from "./entities";
import { orderLine } from "./events";
import { OrdersService } from "./orders.service";

const stockLevel = z.object({ available: z.int32().nonnegative() });

function checkedBy(schema: z.ZodType): PipeTransform {
  return {
    transform(value: unknown): unknown {
      const { data, error } = schema.safeParse(value);
      if (error) throw new BadRequestException(z.prettifyError(error));
      return data;
    },
  };
}

@Controller()
export class ShopController {
  constructor(
    private readonly orders: OrdersService,
    private readonly dataSource: DataSource,
  ) {}

  @Post("orders")
  place(
    @Body(checkedBy(orderLine)) line: z.infer<typeof orderLine>,
    @Headers("x-request-id") requestId?: string,
  ): Promise<Order> {
    return this.orders.place(line.sku, line.quantity, requestId?.slice(0, 256) || undefined);
  }

  @Get("orders/:id")
  async order(@Param("id", ParseUUIDPipe) id: string): Promise<Order> {
    const order = await this.dataSource.manager.findOneBy(Order, { id });
    if (!order) throw new NotFoundException();
    return order;
  }

  @Put("stock/:sku")
  restock(@Param("sku") sku: string, @Body(checkedBy(stockLevel)) level: z.infer<typeof stockLevel>): Promise<Stock> {
    return this.dataSource.manager.save(Stock, { sku, available: level.available });
  }
}
