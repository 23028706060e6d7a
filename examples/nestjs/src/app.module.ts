import { Module } from "@nestjs/common";
import { TerminusModule } from "@nestjs/terminus";
import { TypeOrmModule } from "@nestjs/typeorm";
import { LanebusModule } from "lanebus/nestjs";
import { postgres } from "lanebus/postgres";
import { Order, Stock } from "./entities";
import { OrdersService } from "./orders.service";
import { ReadyController } from "./ready.controller";
import { ShopController } from "./shop.controller";
import { StockHandlers } from "./stock.handlers";

const url = process.env.DATABASE_URL;

@Module({
  imports: [
    // A real service would have migrations in the place of `synchronize`.
    TypeOrmModule.forRoot({ type: "postgres", url, entities: [Order, Stock], synchronize: true }),
    // This transport is also the store of the outbox and the inbox. With another, add `store: postgresStore(pool)`.
    LanebusModule.forRootAsync({ useFactory: () => ({ transport: postgres(url), service: "shop" }) }),
    TerminusModule,
  ],
  controllers: [ShopController, ReadyController],
  providers: [OrdersService, StockHandlers],
})
export class AppModule {}
