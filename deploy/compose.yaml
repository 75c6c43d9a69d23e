# A broker with TLS and a collector. The steps are in docs/deploying.md.
name: edgesketch

services:
  broker:
    image: eclipse-mosquitto:2
    # The key and the password file are readable only by their owner.
    user: ${OWNER:?Set OWNER to your uid:gid in .env}
    volumes:
      - ./mosquitto/edgesketch.conf:/mosquitto/config/mosquitto.conf:ro
      - ./mosquitto/acl:/etc/mosquitto/edgesketch/acl:ro
      - ./mosquitto/passwords:/etc/mosquitto/edgesketch/passwords:ro
      - ./mosquitto/ca.crt:/etc/mosquitto/edgesketch/ca.crt:ro
      - ./mosquitto/broker.crt:/etc/mosquitto/edgesketch/broker.crt:ro
      - ./mosquitto/broker.key:/etc/mosquitto/edgesketch/broker.key:ro
    ports: ["8883:8883", "8884:8884"]
    restart: unless-stopped

  collector:
    build: ..
    hostname: collector
    command:
      - collector
      - --broker=mqtts://_collector@broker?ca=/etc/edgesketch/ca.crt
      - --store=sqlite:////var/lib/edgesketch/fleet.db
      - --listen=0.0.0.0:8080
    environment:
      EDGESKETCH_BROKER_PASSWORD: ${EDGESKETCH_BROKER_PASSWORD:?Set it to the password of _collector in .env}
      EDGESKETCH_TOKEN: ${EDGESKETCH_TOKEN:?Set it to a long random string in .env}
    volumes:
      - store:/var/lib/edgesketch
      - ./mosquitto/ca.crt:/etc/edgesketch/ca.crt:ro
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [broker]
    mem_limit: 4g
    cap_drop: [ALL]
    restart: unless-stopped

volumes:
  store:
