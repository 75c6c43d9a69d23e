"""Input and output: decoders for sensor data, the fleet protocol, and the serial, MQTT and Modbus links."""
