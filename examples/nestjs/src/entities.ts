import { Column, Entity, PrimaryColumn } from "typeorm";

@Entity("orders")
export class Order {
  @PrimaryColumn("uuid") id!: string;
  @Column("text") sku!: string;
  @Column("integer") quantity!: number;
  @Column("text") status!: "placed" | "confirmed" | "refused";
}

@Entity("stock")
export class Stock {
  @PrimaryColumn("text") sku!: string;
  @Column("integer") available!: number;
}
